"""Where an editable install's modules lie, whichever build back end made it.

Most back ends add a folder to `sys.path` by a `.pth` file, which needs nothing from here. The
others install an import hook, whose source holds the paths as literals.
"""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bundler.scan.modules.installed import Distribution


def hooked_modules(distribution: Distribution) -> dict[str, Path]:
    """Module names and their files or folders."""
    hooks = [
        file for file in distribution.files if file.suffix == ".py" and "editable" in file.name
    ]
    found: dict[str, Path] = {}
    for hook in hooks:
        with suppress(OSError, SyntaxError):
            for name, path in _named_paths(ast.parse(hook.read_bytes())):
                found.setdefault(name, path.parent if path.name == "__init__.py" else path)
    if any(hook.name.endswith("_loader.py") for hook in hooks) and distribution.local_source:
        # meson-python names only a build folder, and finds the sources when it rebuilds.
        for folder in (distribution.local_source / "src", distribution.local_source):
            for init in sorted(folder.glob("*/__init__.py")):
                found.setdefault(init.parent.name, init.parent)
    # A package's own folder serves for its submodules.
    return {name: path for name, path in found.items() if name.rpartition(".")[0] not in found}


def _named_paths(tree: ast.Module) -> Iterator[tuple[str, Path]]:
    for node in ast.walk(tree):
        pairs: list[tuple[ast.expr | None, ast.expr]] = []
        if isinstance(node, ast.Dict):  # setuptools, scikit-build-core
            pairs = list(zip(node.keys, node.values, strict=True))
        elif isinstance(node, ast.Call) and len(node.args) == 2:  # hatchling, pdm-backend
            pairs = [(node.args[0], node.args[1])]
        for pair in pairs:
            match pair:
                case ast.Constant(str(name)), ast.Constant(str(path)) if os.path.isabs(path):
                    for candidate in (Path(path), Path(f"{path}.py")):
                        if candidate.exists() and all(map(str.isidentifier, name.split("."))):
                            yield name, candidate
                            break
