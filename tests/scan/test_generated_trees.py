"""On generated packages, the scan finds exactly what Python imports."""

import shutil

from hypothesis import given, settings
from hypothesis import strategies as st

MODULE_NAMES = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map(
    lambda p: ".".join(["p" + p[0], *p[1:]])
)
FORMS = ["import", "from", "relative", "importlib", "optional", "typing", "inside", "star"]


def statement(form, target, package):
    parent, _, last = target.rpartition(".")
    if (
        form == "relative"
        and package
        and target.partition(".")[0] == package.partition(".")[0]
        and parent
    ):
        shared = next(
            n
            for n in range(package.count(".") + 1, 0, -1)
            if parent.split(".")[:n] == package.split(".")[:n]
        )
        dots = "." * (package.count(".") + 2 - shared)
        return f"from {dots}{'.'.join(parent.split('.')[shared:])} import {last}"
    return {
        "from": f"from {parent} import {last}" if parent else f"import {target} as alias",
        "importlib": f"import importlib; importlib.import_module({target!r})",
        "optional": f"try:\n    import {target}\nexcept ImportError:\n    pass",
        "typing": f"from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import {target}",
        "inside": f"def load():\n    import {target}\nload()",
        "star": f"from {target} import *",
    }.get(form, f"import {target}")


@st.composite
def projects(draw):
    names = draw(st.sets(MODULE_NAMES, min_size=2, max_size=9))
    packages = {name.rsplit(".", n)[0] for name in names for n in range(1, name.count(".") + 1)}
    everything = sorted(names | packages)
    files = {}
    for name in ["main", *everything]:
        if name in packages and draw(st.booleans()):
            continue  # A namespace package.
        package = name if name in packages else name.rpartition(".")[0]
        imports = st.tuples(st.sampled_from(FORMS), st.sampled_from(everything))
        chosen = draw(st.lists(imports, min_size=name == "main", max_size=3))
        path = name.replace(".", "/") + ("/__init__.py" if name in packages else ".py")
        files[path] = "".join(f"{statement(*pair, package)}\n" for pair in chosen)
    files["main.py"] += REPORT
    return files


REPORT = """
def run():
    import os, sys
    files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
    return sorted(os.path.relpath(f) for f in files if f.startswith(os.getcwd() + os.sep))
"""


@settings(max_examples=60)
@given(files=projects())
def test_the_scan_matches_python(user, files):
    shutil.rmtree(user.folder)
    manifest = user.write(files).manifest()
    assert sorted(source.path for source in manifest.sources) == user.directly()
    assert manifest.warnings == ()
