"""The project's own compiled modules."""

import pytest

from tests.support.pythons import find_python
from tests.support.user import note_codes, paths, pins

CYTHON = {
    "setup.py": """
        from setuptools import setup
        from Cython.Build import cythonize
        setup(name="fast", ext_modules=cythonize("fast.pyx", language_level=3))
    """,
    "fast.pyx": "import six\ndef total(int n):\n    return sum(six.moves.range(n))\n",
    "main.py": "import fast\ndef run(): return fast.total(10)",
}
C_SOURCE = """
    #include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_core"};
    PyMODINIT_FUNC PyInit__core(void) {
        PyObject *module = PyModule_Create(&definition);
        PyModule_AddIntConstant(module, "VALUE", %s);
        return module;
    }
"""
C_PACKAGE = {
    "setup.py": """
        from setuptools import Extension, setup
        core = Extension("pkg._core", ["csrc/core.c"])
        setup(name="pkg", package_dir={"": "src"}, packages=["pkg"], ext_modules=[core])
    """,
    "csrc/core.c": C_SOURCE % "PY_MINOR_VERSION",
    "src/pkg/__init__.py": "from ._core import VALUE",
    "main.py": "import pkg\ndef run(): return pkg.VALUE",
}


@pytest.fixture
def compiled(user, install, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")
    venv = install("setuptools", "cython", "six")

    def build(files):
        user.write(files).execute([venv / "bin/python", "setup.py", "build_ext", "--inplace"])
        return user

    return build


@pytest.fixture
def other_python():
    find_python("3.12")
    return ("--python", "3.12")


def test_a_cython_modules_imports_are_pinned_and_it_runs_on_another_python(
    compiled, other_python, index
):
    user = compiled(CYTHON)
    here = user.manifest()
    assert (list(pins(here)), here.extensions) == (["six"], ())
    assert user.result("main:run") == 45
    there = user.manifest(python="3.12")
    assert paths(there) == {"main.py", "fast.pyx", "setup.py"}
    assert "compiled-on-host" in note_codes(there)
    assert user.result("main:run", *other_python) == 45


def test_the_host_compiles_once_for_each_change_of_the_source(compiled, other_python):
    user = compiled(C_PACKAGE)

    def run(files, *flags):
        done = user.write(files).bundle("run", "main:run", *other_python, *flags)
        return done.stdout.strip(), "compiling pkg._core" in done.stderr

    assert run({}) == ("12", True)
    assert run({"main.py": "import pkg\ndef run(): return -pkg.VALUE"}) == ("-12", False)
    table = {"csrc/core.c": C_SOURCE % '\n    #include "k.table"\n    ', "csrc/k.table": "7"}
    assert run(table, "--include", "csrc/k.table") == ("-7", True)
    assert run({"csrc/k.table": "8"}, "--include", "csrc/k.table") == ("-8", True)
    user.write({"csrc/core.c": C_SOURCE % "no_such_name"})
    message = user.refused("run", "main:run", *other_python, expect=3)
    assert "no_such_name" in message
    assert "submit" not in message
