"""No file imports itself by way of others, even inside a function or under TYPE_CHECKING."""

import ast
import graphlib
import importlib.util

import pytest

from tests.support import CHECKOUT


def import_graph(*packages):
    """For each module in these packages, those of them that it imports."""
    files = {}
    for package in packages:
        for file in package.rglob("*.py"):
            parts = file.relative_to(package.parent).with_suffix("").parts
            files[".".join(parts).removesuffix(".__init__")] = file
    return {name: set(imported_by(name, files)) & files.keys() for name in files}


def imported_by(name, files):
    package = name if files[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(files[name].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{module}.{alias.name}"
                yield submodule if submodule in files else module


def find_circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_files_import_each_other():
    graph = import_graph(CHECKOUT / "bundler", CHECKOUT / "runner/bundle_runner")
    assert "bundle_runner.errors" in graph["bundler.contents.gathering"]
    circle = find_circle(graph)
    assert not circle, " imports ".join(circle)


@pytest.mark.parametrize(
    "source",
    [
        "import pkg.a",
        "from pkg import a",
        "from .a import name",
        "def late():\n    from pkg.a import name",
        "if TYPE_CHECKING:\n    from pkg.a import Name",
    ],
)
def test_every_form_of_import_counts(tmp_path, source):
    package = tmp_path / "pkg"
    package.mkdir()
    (package / "a.py").write_text("import pkg.b")
    (package / "b.py").write_text(source)
    assert set(find_circle(import_graph(package))) == {"pkg.a", "pkg.b"}
