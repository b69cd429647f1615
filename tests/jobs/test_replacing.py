"""Which local files a pull replaces, and pulling when a job ends."""

import sys
from pathlib import Path

import pytest

from tests.support.hidden_outputs import CLI_WITH_HIDDEN_OUTPUT, HIDE_AN_OUTPUT

REDO = "import sys\nopen('results/table.csv', 'a').write(sys.argv[1])"
WRITER = """
    import bundler

    @bundler.remote(cluster="local")
    def write(text):
        open("out.txt", "w").write(text)
        return len(text)
"""


@pytest.fixture
def table(user):
    user.write({"redo.py": REDO, "results/table.csv": "old"}).commit()
    return user.folder / "results/table.csv"


def redo(user, text, *flags, expect=0):
    return user.bundle("run", "redo.py", *flags, "--", text, expect=expect)


def test_the_file_that_travelled_is_replaced_and_so_is_one_from_an_earlier_pull(user, table):
    redo(user, "A")
    first = user.json("status")["job"]
    redo(user, "B")
    user.bundle("pull", first)
    assert table.read_text() == "oldA"
    user.bundle("pull")
    assert table.read_text() == "oldB"
    user.bundle("pull", first)
    assert table.read_text() == "oldA"


@pytest.mark.parametrize("was_pulled", [False, True])
def test_a_file_that_the_user_has_changed_stays(user, table, was_pulled):
    redo(user, "A", "--pull" if was_pulled else "--no-pull")
    assert table.read_text() == ("oldA" if was_pulled else "old")
    redo(user, "B")
    table.write_text("own")
    assert "differ here" in user.refused("pull")
    assert table.read_text() == "own"


def test_whoever_waits_for_a_job_with_pull_fetches_its_files(user, table):
    redo(user, "A", "--pull", "--detach")
    assert "1 file fetched" in user.bundle("result").stderr
    assert table.read_text() == "oldA"


def test_a_blocking_call_names_its_files_and_fetches_them_if_asked(user):
    done = user.script(f"""{WRITER}
    import os
    write("a")
    print(os.path.exists("out.txt"))
    write.options(pull=True)("b")
    print(open("out.txt").read())
    print(list(write.options(pull=True).map("cd")), open("job-1/out.txt").read())
    """)
    assert done.stdout == "False\nb\n[1, 1] d\n"
    assert "wrote 1 file, 1 B; fetch with `bundle pull " in done.stderr


def test_a_call_whose_file_cannot_be_replaced_raises_and_keeps_its_value(user):
    user.write({"out.txt": "own", ".gitignore": "out.txt"}).commit()
    done = user.script(f"{WRITER}\n    write.options(pull=True)('abc')", expect=1)
    assert "these differ here" in done.stderr
    assert (user.folder / "out.txt").read_text() == "own"
    assert user.json("result", expect=2)["result"] == 3


def test_an_executor_refuses_pull(user):
    script = "import bundler\nbundler.Executor('local', pull=True).submit(abs, 1).result()"
    assert "future.job.pull()" in user.script(script, expect=1).stderr


@pytest.mark.parametrize("remover", ["gc", "a purge"])
def test_the_only_copy_of_an_earlier_jobs_file_stays(user, table, remover):
    redo(user, "A")
    first, folder = user.json("status")["job"], user.json("result")["folder"]
    redo(user, "B")
    user.bundle("pull", first)
    if remover == "gc":
        user.bundle("gc", first)
    else:
        for original in Path(folder).rglob("table.csv"):
            original.unlink()
    assert "differ here" in user.refused("pull")
    assert table.read_text() == "oldA"


def test_a_command_that_needs_every_output_fails_while_one_is_hidden(user):
    user.write({"main.py": "open('out.txt', 'w').close()"})
    job = user.json("ship", "main.py", "--cluster", "local")["job"]
    for words in (("pull", job, "--dry-run"), ("gc", job, "--only", "*.txt", "--yes")):
        done = user.execute([sys.executable, "-c", CLI_WITH_HIDDEN_OUTPUT, *words], expect=3)
        assert "a.executed.ipynb, which the host lists" in done.stderr
    assert user.json("pull", job)["fetched"] == ["out.txt"]


def test_a_call_with_a_hidden_output_fails_its_pull_while_other_calls_run(user):
    script = """
import time, bundler

calls = bundler.remote(lambda s: time.sleep(s), cluster="local", pull=True).map([0, 100])
try:
    calls.jobs[0].result()
finally:
    calls.cancel()
"""
    assert "the host cannot read these" in user.script(HIDE_AN_OUTPUT + script, expect=1).stderr
