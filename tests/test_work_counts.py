"""What keeps a ship quick. These count work, since times would vary from run to run."""

import ast
import keyword
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from bundler.config.machine import this_machine
from bundler.scan.entries import shell
from bundler.scan.source import calls, expressions
from bundler.scan.source.reader import read_facts
from tests.support.packages import make_wheel

SHIP = """
    import atexit, sys
    from bundler.cli import main

    atexit.register(lambda: print(*sys.modules))
    sys.argv[1:] = ["ship", "train.py", "--cluster", "local"]
    main()
"""
PROJECT = {
    "train.py": "import model\nprint(len(open('weights.bin', 'rb').read()))",
    "model.py": "import layers",
    "layers.py": "import json",
    "weights.bin": bytes(100_000),
    "notes.txt": "tracked, and never named " * 1000,
}


def test_a_ship_loads_few_modules(user):
    loaded = user.write(PROJECT).commit().script(SHIP).stdout.split()
    ours = [name for name in loaded if name.partition(".")[0] in ("bundler", "bundle_runner")]
    assert "bundler.launch.steps" in ours
    assert len(ours) <= 150
    assert not {"libcst", "paramiko", "dill", "tarfile", "tree_sitter"} & set(loaded)


@pytest.fixture(scope="module")
def events():
    """The files that are opened and the sources that are parsed, while a test listens."""
    listeners = []

    def hear(event, arguments):
        if listeners and event in ("open", "compile"):
            listeners[0].append((event, arguments[0]))

    sys.addaudithook(hear)  # It cannot be removed.
    return listeners


def test_an_unchanged_rebuild_parses_nothing_and_reads_only_what_travels(
    user, events, install, tmp_path, monkeypatch
):
    monkeypatch.setattr("bundler.project.inventory._SETTLING_NANOSECONDS", 0)
    wheel = make_wheel(tmp_path / "wheels", "tiny")
    install(wheel)
    user.write(PROJECT | {"layers.py": "import tiny", "unused.bin": bytes(100_000)})
    sources = {file.read_bytes() for file in user.folder.glob("*.py")}

    def build():
        events.append(heard := [])
        try:
            manifest = user.command_manifest("train.py")
        finally:
            events.clear()
        opened = (Path(str(path)) for event, path in heard if event == "open")
        read = Counter(file.name for file in opened if file.parent in (user.folder, wheel.parent))
        parsed = [text for event, text in heard if event == "compile" and text in sources]
        return manifest, read, parsed

    first, read_at_first, parsed_at_first = build()
    assert (wheel.name in read_at_first, bool(parsed_at_first)) == (True, True)
    again, read, parsed = build()
    assert (again, parsed) == (first, [])
    assert read == {"train.py": 3, "model.py": 1, "layers.py": 1, "weights.bin": 3}


def test_a_script_that_calls_itself_is_not_read_at_every_depth(user, monkeypatch):
    read, read_shell = Counter(), shell.read_shell

    def counted(source, *rest):
        read[source] += 1
        return read_shell(source, *rest)

    monkeypatch.setattr(shell, "read_shell", counted)
    user.write({"Makefile": "all:\n\t$(MAKE) all\n\tpython train.py", "train.py": "import yaml"})
    assert [pin.key for pin in user.command_manifest("make").requirements] == ["pyyaml"]
    assert 0 < read["python train.py"] <= 3


def test_the_quick_test_of_a_calls_name_skips_no_rule(monkeypatch):
    """Calls everything that the rules name, as a function and as a method."""
    rules = Path(calls.__file__).read_text() + Path(expressions.__file__).read_text()
    names = sorted(set(re.findall(r'"\.?([A-Za-z_]\w*(?:\.\w+)*)"', rules)))
    forms = ('{}("a/b.txt", "c/d")', 'x.{}("$A/b.txt")', 'Path("e").{}()')
    lines = [form.format(name) for name in names for form in forms if not keyword.iskeyword(name)]
    tree = ast.parse("\n".join(lines))
    quick = read_facts(tree, this_machine(), is_package=False, is_main=False)
    monkeypatch.setattr(expressions, "_is_known", lambda name, method: True)
    assert quick.paths
    assert vars(quick) == vars(read_facts(tree, this_machine(), is_package=False, is_main=False))
