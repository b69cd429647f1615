"""A command's input and output are those of `bundle`."""

import json
import os
import subprocess

CAT = {"t.py": "import sys; print(sys.stdin.read())", "quiet.py": "print('ran')"}


def shell(user, line):
    return user.execute(["bash", "-c", line.replace("bundle", user.command[0])])


def test_input_counts_for_the_cache_and_is_repeated(user):
    user.write({**CAT, "in.txt": "file"})
    runs = "echo a | bundle run t.py --cache; (sleep 2; echo b) | bundle run t.py --cache"
    assert shell(user, f"{runs}; bundle run t.py < in.txt").stdout.split() == ["a", "b", "file"]
    assert user.bundle("run", user.json("status")["job"]).stdout == "file\n"
    assert user.bundle("logs").stdout == "file\n"


def test_a_loop_keeps_its_input(user):
    line = "printf '1\\n2\\n' | while read n; do bundle run quiet.py; done"
    assert shell(user.write(CAT), line).stdout == "ran\nran\n"


def test_an_input_that_nobody_writes_to_neither_hangs_nor_reads_as_empty(user):
    user.write(CAT)
    reading, writing = os.pipe()
    with open(reading) as silent, open(writing, "w"):
        quiet, reader = (
            subprocess.run(
                user.argv("run", name),
                cwd=user.folder,
                stdin=silent,
                capture_output=True,
                timeout=120,
            )
            for name in ("quiet.py", "t.py")
        )
    assert (quiet.returncode, quiet.stdout) == (0, b"ran\n")
    assert (reader.returncode, b"nothing was piped in" in reader.stderr) == (1, True)


def test_a_terminal_does_not_read_as_empty(user):
    user.write(CAT)
    controller, terminal = os.openpty()
    with open(controller), open(terminal) as stdin:
        quiet, reader = (
            subprocess.run(user.argv("run", name), cwd=user.folder, stdin=stdin, timeout=120)
            for name in ("quiet.py", "t.py")
        )
    assert (quiet.returncode, reader.returncode) == (0, 1)


def test_output_and_errors_keep_their_order_in_one_file(user):
    said = shell(user, "bundle run -- 'echo 1; echo 2 >&2; echo 3' 2>&1").stdout
    assert "1\n2\n3\n" in said


def test_a_command_among_a_jobs_files_does_not_get_that_jobs_input(user):
    user.write({"echo.py": "import sys; print(repr(sys.stdin.read()))"})
    piped = user.execute(["sh", "-c", 'echo earlier | "$0" run echo.py --json', *user.command])
    job = json.loads(piped.stdout)["job"]
    assert user.bundle("exec", "--bundle", job, "--", "python", "echo.py").stdout == "''\n"
    assert user.bundle("run", job).stdout == "'earlier\\n'\n"
