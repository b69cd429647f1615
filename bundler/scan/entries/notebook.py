"""A notebook's cells as one Python source, with IPython's magics turned into what they do."""

from __future__ import annotations

import ast
import json
import re
import warnings
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.lazy import regex
from bundler.config.files import read_text

_MAGIC = regex(r"(\s*)(?:[\w, ]+=\s*)?(!(?!=)|%(?=[a-z]))(.*)")
_RUNS_ITS_BODY = ("%%time", "%%timeit", "%%capture", "%%prun")
_SHELL_CELLS = ("%%bash", "%%sh")
# In a cell's metadata: when it ran, and in Colab who ran it.
_OF_THE_LAST_RUN = ("execution", "ExecuteTime", "executionInfo", "outputId")
_MAKES_MODULES = regex(
    r"^\s*(%%(writefile|file|cython)|%cd|[%!].*\b(install|clone)\b)", re.MULTILINE
)


def notebook_source(file: Path, shown: str) -> tuple[bytes, bool]:
    """The source, and whether its imports are sure to be needed: a cell may install them."""
    hint = "open it in Jupyter, and save it again"
    try:
        notebook = json.loads(read_text(file))
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        cells = ["".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code"]
    except ValueError as error:
        raise BundleError(f"{shown} is not valid JSON: {error}", hint) from None
    except (AttributeError, KeyError, TypeError):
        raise BundleError(f"{shown} is not a notebook of format 4", hint) from None
    if not str(language).lower().startswith("python"):
        raise BundleError(
            f"{shown} is a notebook in {language}", "only Python notebooks can be run"
        )
    source = "\n".join([*map(_as_python, cells), "import subprocess"])
    return source.encode(errors="replace"), not any(map(_MAKES_MODULES.search, cells))


def without_outputs(content: bytes) -> bytes:
    """The notebook as Jupyter saves it after "Clear All Outputs", in UTF-8.

    Outputs may hold tokens or private data. Content that is no notebook is returned as it is.
    """
    try:
        notebook = json.loads(content)
        for sheet in notebook.get("worksheets", [notebook]):  # Format 3 has worksheets.
            for cell in sheet["cells"]:
                _clear(cell)
        notebook.get("metadata", {}).pop("widgets", None)  # What each widget last showed.
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        return content
    text = json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes JSON's own escape.


def _clear(cell: dict[str, Any]) -> None:
    if "outputs" in cell:
        cell["outputs"] = []
    if "execution_count" in cell:
        cell["execution_count"] = None
    cell.pop("prompt_number", None)
    for name in _OF_THE_LAST_RUN:
        cell.get("metadata", {}).pop(name, None)


def _as_python(cell: str) -> str:
    first, _, body = cell.lstrip().partition("\n")
    if first.startswith(_SHELL_CELLS):
        return _shell(body)
    if first.startswith("%%"):
        return f"\n{_as_python(body)}" if first.startswith(_RUNS_ITS_BODY) else ""
    for source in (cell, "\n".join(map(_line_as_python, cell.splitlines()))):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ast.parse(source)
            return source
        except (SyntaxError, ValueError):
            continue
    # IPython has more forms than these, so the rest counts as computed code.
    imports = re.findall(r"^(?:import [\w.]+|from [\w.]+ import \w+)", cell, re.MULTILINE)
    return "\n".join([*imports, "exec(...)"])


def _line_as_python(line: str) -> str:
    magic = _MAGIC.fullmatch(line)
    if magic is None:
        return re.sub(r"^(\s*)(\?+[\w.]+|[\w.]+\?+)\s*$", r"\1pass", line)
    indent, sign, text = magic.groups()
    name, _, rest = text.partition(" ")
    rest = rest.strip()
    if sign == "!":
        return indent + _shell(text)
    python = {
        "time": rest,
        "run": _shell(f"python {rest}"),
        "cd": f"import os; os.chdir({rest!r})",
        "load_ext": f"import importlib.util; importlib.util.find_spec({rest!r})",
        "matplotlib": "import matplotlib",
        "pylab": "import matplotlib, numpy",
    }
    return indent + (python.get(name) or "pass")


def _shell(line: str) -> str:
    """Under a condition, since IPython goes on after one that fails."""
    return f"subprocess.run({line!r}, shell=True) if _ else None"
