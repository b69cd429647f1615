import shutil
import sys
import sysconfig

import pytest

from bundler import BundleError
from tests.support.packages import make_wheel
from tests.support.user import paths, pins

BACK_ENDS = {
    "setuptools": ("setuptools", "setuptools.build_meta", "src/", ""),
    "setuptools-hook": (
        "setuptools",
        "setuptools.build_meta",
        "",
        '[tool.setuptools]\npackages = ["sibling"]',
    ),
    "hatchling": ("hatchling", "hatchling.build", "src/", ""),
    "hatchling-hook": (
        "hatchling",
        "hatchling.build",
        "src/",
        "[tool.hatch.build]\ndev-mode-exact = true",
    ),
    "flit": ("flit_core", "flit_core.buildapi", "", ""),
    "poetry": ("poetry-core", "poetry.core.masonry.api", "src/", ""),
    "pdm": ("pdm-backend", "pdm.backend", "src/", ""),
    "pdm-hook": (
        "pdm-backend",
        "pdm.backend",
        "src/",
        '[tool.pdm.build]\neditable-backend = "editables"',
    ),
    "scikit-build": (
        "scikit-build-core",
        "scikit_build_core.build",
        "src/",
        "[tool.scikit-build]\nwheel.cmake = false",
    ),
    "uv": ("uv_build", "uv_build", "src/", ""),
}
MAIN = """
    import importlib.metadata
    import tool
    from sibling import part

    def run():
        return part.describe(), tool.VERSION, importlib.metadata.version("sibling")
"""


def write_sibling(user, back_end, folder="sibling"):
    requires, module, source, settings = BACK_ENDS[back_end]
    user.write(
        {
            "../sibling/pyproject.toml": f'[build-system]\nrequires = ["{requires}"]\nbuild-backend = "{module}"\n'
            f'[project]\nname = "sibling"\nversion = "2.5"\ndescription = "x"\ndependencies = ["attrs"]\n{settings}',
            f"../sibling/{source}{folder}/__init__.py": "",
            f"../sibling/{source}{folder}/unused.py": "",
            f"../sibling/{source}{folder}/words.txt": "from the sibling",
            f"../sibling/{source}{folder}/part.py": "from pathlib import Path\n"
            "def describe(): return Path(__file__).with_name('words.txt').read_text()",
            "main.py": MAIN,
        }
    )
    return user.folder.parent / "sibling"


@pytest.fixture(autouse=True)
def wheel_with_a_script(index):
    make_wheel(index, "tool", entry_points="[console_scripts]\ntool = tool:main\n")


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_an_editable_travels_and_its_dependencies_are_pinned(user, install, back_end):
    sibling = write_sibling(user, back_end)
    install("tool", "--editable", sibling)
    manifest = user.build(output="b.tar.gz").manifest
    assert {"attrs", "tool"} <= set(pins(manifest)) <= {"attrs", "tool", "editables"}
    assert "sibling/part.py" in paths(manifest)
    assert "sibling/unused.py" not in paths(manifest)
    shutil.rmtree(sibling)
    assert user.result("b.tar.gz") == ["from the sibling", "1.0", "2.5"]


def test_an_editable_whose_folder_has_another_name(user, install):
    sibling = write_sibling(user, "setuptools-hook", folder="code")
    with open(sibling / "pyproject.toml", "a") as file:
        file.write('\npackage-dir = {sibling = "code"}')
    install("tool", "--editable", sibling)
    assert user.result("main:run") == ["from the sibling", "1.0", "2.5"]


def test_a_local_install_travels_as_it_was_installed(user, install):
    sibling = write_sibling(user, "hatchling")
    install("tool", sibling)
    (sibling / "src/sibling/words.txt").write_text("edited since")
    assert set(pins(user.manifest())) == {"attrs", "tool"}
    assert user.result("main:run") == user.directly() == ["from the sibling", "1.0", "2.5"]


def test_an_editable_that_only_a_pinned_library_imports_travels(user, install, index):
    sibling = write_sibling(user, "hatchling")
    make_wheel(
        index,
        "outer",
        files={"outer.py": "from sibling.part import describe"},
        requires=["sibling"],
    )
    install("outer", "--editable", sibling)
    user.write({"main.py": "import outer\ndef run(): return outer.describe()"})
    assert user.result("main:run") == "from the sibling"


def test_plug_ins_are_found_by_their_group(user, install, index):
    make_wheel(index, "plug", entry_points="[demo.plugins]\nplug = plug:VERSION\n")
    install("plug", "tool")
    main = "from importlib.metadata import entry_points\ndef run(): return [e.load() for e in entry_points(group='demo.plugins')]"
    assert pins(user.write({"main.py": main}).manifest()) == {"plug": "1.0"}
    assert user.result("main:run") == ["1.0"]


def test_a_compiled_extension_for_another_platform_is_an_error(user):
    name = f"fast{sysconfig.get_config_var('EXT_SUFFIX')}"
    user.write({"main.py": "import fast\ndef run(): pass", name: b"\x7fELF"})
    manifest = user.manifest()
    assert name in paths(manifest)
    assert not manifest.portable
    with pytest.raises(BundleError, match=f"{name} is compiled for"):
        user.build(platform="macos-aarch64")


def test_an_extension_for_another_python_names_the_file_that_asks_for_that(user, monkeypatch):
    monkeypatch.delenv("VIRTUAL_ENV")
    here = f"3.{sys.version_info.minor}"
    name = f"fast{sysconfig.get_config_var('EXT_SUFFIX')}"
    user.write(
        {"main.py": "import fast\ndef run(): pass", name: b"\x7fELF", ".python-version": "3.9"}
    )
    with pytest.raises(
        BundleError, match=f".python-version asks for Python 3.9; build with --python {here}"
    ):
        user.build()
