"""Whatever has changed since the last build, a rebuild gives what a cold build gives."""

import mmap
import os
import shutil

from hypothesis import given, settings
from hypothesis import strategies as st

from bundle_runner.errors import BundleError
from bundler.scan.source.parser import Parser, ReadAhead
from tests.support.user import eventually

MODULES = ("a.py", "b.py", "a/__init__.py", "a/b.py", "src/b.py")
DATA = ("data/x.csv", "data/y.csv", "x.csv")
LINES = (
    "import a",
    "try:\n    import b\nexcept ImportError:\n    pass",
    "def late():\n    from a import b",
    "import importlib, sys; importlib.import_module(sys.argv[1])",
    "import glob; glob.glob('data/*.csv')",
    "import os; os.path.exists('x.csv') and open('x.csv')",
)
TOKEN = "ghp_" + "aB3" * 12
# They are large enough for their search to be remembered, and all of one size.
TABLES = [start.ljust(20_000) for start in ("1", "2", "#!", TOKEN)]

CODE = st.lists(st.sampled_from(LINES), max_size=3).map("\n".join)
CHANGES = st.one_of(
    st.tuples(st.just("main.py"), CODE),
    st.tuples(st.sampled_from(MODULES), st.none() | CODE),
    st.tuples(st.sampled_from(DATA), st.none() | st.sampled_from(TABLES)),
)


def built(user):
    try:
        return user.command_manifest("main.py")
    except BundleError as error:
        return error.message


@settings(max_examples=15)
@given(changes=st.lists(CHANGES, min_size=4, max_size=8))
def test_a_rebuild_equals_a_cold_build(user, tmp_path, monkeypatch, changes):
    shutil.rmtree(user.folder)
    user.write({"main.py": "\n".join(LINES[-2:]), **dict.fromkeys(DATA, TABLES[0])})
    for name, content in [("a.py", ""), *changes]:
        if content is None:
            (user.folder / name).unlink(missing_ok=True)
        else:
            user.write({name: content})
            os.utime(user.folder / name, (1e9, 1e9))  # As after `cp -p`, so the time shows nothing.
        monkeypatch.setenv("BUNDLE_HOME", str(tmp_path / "warm"))
        again = built(user)
        monkeypatch.setenv("BUNDLE_HOME", str(tmp_path / "cold"))
        shutil.rmtree(tmp_path / "cold", ignore_errors=True)
        assert again == built(user)


def test_a_write_that_changes_no_time_is_seen(user, monkeypatch):
    monkeypatch.setattr("bundler.project.inventory._SETTLING_NANOSECONDS", 0)
    user.write({"main.py": "open('x.csv')", "x.csv": TABLES[0]})
    with open(user.folder / "x.csv", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        builds = []
        for start in ("A", "B", TOKEN):
            mapped[: len(start)] = start.encode()
            builds.append(built(user))
    assert builds[0].files != builds[1].files
    assert "holds a GitHub token" in builds[2]


def test_what_other_processes_read_ahead_is_what_the_scan_would_read(user, tmp_path, monkeypatch):
    """The scan is held up until a helper has delivered, so that its work is really used."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    monkeypatch.setattr("bundler.scan.source.parser._WORTH_A_HELPER", 700)
    files = {f"pkg/m{n:02}.py": f"import pkg.m{n + 1:02}\nNAME = 'x.csv'" for n in range(40)}
    user.write(files | {"pkg/m40.py": "import yaml", "pkg/__init__.py": "", "x.csv": ""})
    user.write({"main.py": "import pkg.m00"})
    delivered, keep, claim = [], Parser._keep, ReadAhead.claim

    def claim_after_a_delivery(ahead, digest):
        eventually(lambda: not ahead._helpers or len(delivered) > 5)
        claim(ahead, digest)

    with monkeypatch.context() as patch:
        patch.setattr(Parser, "_keep", lambda *given: delivered.append(keep(*given)))
        patch.setattr(ReadAhead, "claim", claim_after_a_delivery)
        helped = built(user)
    monkeypatch.setenv("BUNDLE_HOME", str(tmp_path / "cold"))
    monkeypatch.setattr(ReadAhead, "start", lambda *given: None)
    assert delivered
    assert helped == built(user)
