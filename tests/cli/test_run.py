"""The whole path on this machine."""

import json
import os
import shutil
import signal
from pathlib import Path

import pexpect
import pytest

from bundle_runner.system.processes import is_alive
from tests.support.user import User, eventually, read_until


@pytest.fixture
def user(user):
    return user.copy("jobs")


def start_waiting(user, gate="/never", *flags):
    process = user.start("run", "work:wait_for", "--arg", f"gate={gate}", *flags)
    return process, [int(word) for word in read_until(process.stderr, "waiting as").split()[2:]]


def test_the_answer_goes_to_stdout_and_all_else_to_stderr(user):
    done = user.bundle("run", "work:echo", "--arg", "value={'a': (1, 2)}")
    assert done.stdout == "{'a': (1, 2)}\n"
    assert "work.py is being imported" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        (["work:echo"], None),
        (["work:echo", "--arg", "value={1: 2}"], "{1: 2}"),
        (["work:echo", "--args", "[NaN]"], "nan"),
        (["work:Model.score", "--args", "[1]"], 2),
        (["work.py:Model.create", "--args", '{"x": 1}'], "Model 1"),
        (["work:wait_a_moment"], "awaited"),
        (["work:leave", "--arg", "status=0"], None),
    ],
)
def test_results_as_json(user, arguments, result):
    document = user.json("run", *arguments)
    assert (document["state"], document["result"]) == ("succeeded", result)


def test_numpys_numbers_are_json_too(user):
    main = "import numpy as n\ndef run(): return {'n': n.int64(3), 'ok': n.bool_(1), 'x': n.ones(2, 'f')}"
    assert user.write({"main.py": main}).result("main:run") == {"n": 3, "ok": True, "x": [1, 1]}


def test_an_exception_shows_the_users_lines(user):
    done = user.bundle("run", "work:fail", "--json", expect=1)
    error = json.loads(done.stdout)["error"]
    assert (error["type"], error["message"]) == ("work.Diverged", "the loss is inf")
    assert error["traceback"].splitlines()[1].startswith('  File "work.py", line ')
    assert 'raise Diverged(f"the loss is {loss}")' in done.stderr


@pytest.mark.parametrize(
    ("arguments", "exit_code", "state", "expected"),
    [
        (["work:leave", "--arg", "status=4"], 1, "failed", "sys.exit(4)"),
        (["work:return_a_lock"], 1, "failed", "it holds a lock"),
        (["work:crash", "--arg", "name=SIGSEGV"], 3, "failed", "crashed with SIGSEGV"),
        (["work:crash", "--arg", "name=SIGKILL"], 3, "lost", "ended by SIGKILL"),
        (["work:wait_for", "--arg", "gate=/never", "--time", "1s"], 3, "timeout", "time limit"),
    ],
)
def test_other_endings(user, arguments, exit_code, state, expected):
    document = user.json("run", *arguments, expect=exit_code)
    assert document["state"] == state
    assert expected in document["error"]["message"]


def test_with_no_target_the_last_build_is_repeated_on_todays_code(user):
    assert "nothing has been built" in user.refused("run")
    user.write({"main.py": "def f(a, b): return a + b"}).bundle(
        "run", "main:f", "--arg", "a=2", "--arg", "b=3"
    )
    user.bundle("run", "work:echo", "--dry-run")
    done = user.write({"main.py": "def f(a, b): return a * b"}).bundle("run", "--arg", "b=5")
    assert done.stdout == "10\n"
    assert "main:f --arg a=2 --arg b=5" in done.stderr
    assert "reused" in done.stderr


def test_a_files_arguments_can_be_overridden_and_its_content_cannot(user):
    user.write({"arguments.json": b'\xef\xbb\xbf[1,\r\n "old"]'})
    file = user.bundle("build", "work:echo", "--args", "@arguments.json").stdout.strip()
    assert user.result(file, "--arg", "label=007") == [1, "007"]
    assert "did you mean 'label'?" in user.refused("run", file, "--arg", "lable=x")
    assert "never changes" in user.refused("run", file, "--slim")


def test_a_bundle_for_another_platform_is_refused_with_the_command_that_rebuilds_it(user):
    user.write({"main.py": "import attr\ndef run(): pass"}).build(
        platform="macos-aarch64", output="mac.tar.gz"
    )
    assert "bundle build main:run --platform linux-" in user.refused("run", "mac.tar.gz")


def test_a_python_that_the_host_lacks_lists_those_that_it_has(user):
    message = user.refused("run", "work:echo", "--python", "3.99", expect=3)
    assert "needs Python 3.99" in message
    assert "found 3." in message


def test_odd_paths_and_values_stay_text(user, tmp_path):
    odd = 'it\'s "50%" $HOME `é` *'
    user = User(tmp_path / odd).copy("jobs")
    names = ["--arg", "names=['ODD']", "--setenv", f"ODD={odd}\n;"]
    assert user.result(
        "work:variables", *names, env={"BUNDLE_HOME": str(tmp_path / f"{odd} home")}
    ) == {"ODD": f"{odd}\n;"}


def test_a_secret_reaches_the_job_and_stays_nowhere(user, tmp_path):
    user.write({".env": "export DB_PASSWORD='s3cret $value'\r\n"})
    user.write({"main.py": "import os\ndef run(): return os.environ['DB_PASSWORD'][::-1]"})
    assert user.result("main:run", "--secret", "DB_PASSWORD") == "eulav$ terc3s"
    stored = [
        file
        for file in (tmp_path / "home").rglob("*")
        if file.is_file() and "envs" not in file.parts
    ]
    assert not [file for file in stored if b"s3cret" in file.read_bytes()]


def test_workdir_is_where_the_function_starts(user, tmp_path):
    user.write({"../there/x": "found"})
    assert user.result("work:read", "--arg", "path=x", "--workdir", tmp_path / "there") == "found"


def test_outputs_are_listed_and_pulled_without_losing_an_edit(user):
    done = user.bundle("run", "work:write_files")
    assert done.stdout == "True\n"
    assert "out/it's a $file.txt" in done.stderr
    local = user.folder / "out/it's a $file.txt"
    pulled = user.json("pull")
    assert pulled["fetched"] == ["out/it's a $file.txt"]
    assert local.read_text() == pulled["job"]
    assert user.json("pull")["fetched"] == []
    local.write_text("my edit")
    assert "--force" in user.refused("pull")
    assert local.read_text() == "my edit"
    user.bundle("pull", "--force")
    assert local.read_text() == pulled["job"]


def test_a_detached_job_is_there_for_other_processes(user, tmp_path):
    job = user.bundle(
        "run", "work:wait_for", "--arg", f"gate={tmp_path}/gate", "--detach"
    ).stdout.strip()
    following = user.start("logs", "-f", job[:5])
    read_until(following.stdout, "waiting as")
    assert [(each["job"], each["state"]) for each in user.json("jobs")["jobs"]] == [
        (job, "running")
    ]
    following.send_signal(signal.SIGINT)
    assert following.wait() == 130
    assert user.json("status")["state"] == "running"
    assert job in user.refused("cancel")
    (tmp_path / "gate").touch()
    assert user.bundle("result").stdout == "through\n"
    assert user.bundle("logs", job).stdout.endswith("released\n")
    assert "already ended" in user.bundle("cancel", job).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_with_no_terminal_a_signal_cancels_and_leaves_no_process(user, number):
    process, pids = start_waiting(user)
    process.send_signal(number)
    assert process.wait() == 130
    assert user.json("status")["state"] == "cancelled"
    assert not any(map(is_alive, pids))


def test_a_hang_up_detaches(user, tmp_path):
    process, _ = start_waiting(user, tmp_path / "gate")
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 130
    (tmp_path / "gate").touch()
    assert user.json("result")["result"] == "through"


def test_a_job_needs_no_nohup(user, tmp_path):
    user.write({"../bin/nohup": "#!/bin/sh\nexit 127", "go.py": "print('ran')"})
    (tmp_path / "bin/nohup").chmod(0o755)
    path = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert user.bundle("run", "go.py", env=path).stdout == "ran\n"


@pytest.mark.parametrize(("reply", "state"), [("", "running"), ("c", "cancelled")])
def test_on_a_terminal_ctrl_c_asks(user, reply, state):
    command, *arguments = user.argv("run", "work:wait_for", "--arg", "gate=/never")
    terminal = pexpect.spawn(command, arguments, cwd=user.folder, timeout=60)
    terminal.expect("waiting as")
    terminal.sendintr()
    terminal.expect("ancel")
    terminal.sendline(reply)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130
    status = user.json("status")
    user.bundle("cancel", status["job"])
    assert status["state"] == state


def test_a_runner_that_is_killed_takes_the_call_with_it_and_is_lost(user):
    process, (call, daemon) = start_waiting(user)
    os.kill(int(user.json("status")["scheduler_id"]), signal.SIGKILL)
    assert process.wait() == 3
    os.kill(daemon, signal.SIGKILL)  # It left the call's group, and nobody is left to look for it.
    assert user.json("status")["state"] == "lost"
    eventually(lambda: not is_alive(call))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "work:echo", "--mem", "lots"], "--mem 'lots'"),
        (["run", "work:echo", "--time", "1:30"], "ambiguous"),
        (["run", "work:echo", "--cpus", "0"], "--cpus"),
        (["run", "work:echo", "--cpus", "x"], "--cpus"),
        (["run", "work:echo", "--nodes", "2"], "has no --nodes"),
        (["run", "work:echo", "--arg", "value"], "NAME=VALUE"),
        (["run", "work:echo", "--arg", "valeu=1"], "did you mean 'value'?"),
        (["run", "work:echo", "--args", "{'a': 1}"], "not valid JSON"),
        (["run", "work:echo", "--args", "@nowhere.json"], "nowhere.json"),
        (["run", "work:echo", "--secret", "UNSET_ANYWHERE"], "has no value"),
        (["run", "work:echo", "--mount", "data=/no/such/place"], "does not exist"),
        (["run", "work:echo", "--mount", "../up=/tmp"], "inside the working folder"),
        (["run", "work:echo", "--setenv", "PATH=/opt/bin"], "would hide"),
        (["run", "missing.tar.gz"], "neither"),
        (["ship", "work:echo"], "--cluster"),
        (["build", "work:echo", "-o", "/proc/nowhere/b.tar.gz"], "/proc/nowhere"),
        (["status", "zzz"], "no job 'zzz'"),
        (["shpi"], "did you mean 'ship'?"),
    ],
)
def test_bad_input_gets_one_message_and_a_hint(user, arguments, expected):
    assert expected in user.refused(*arguments)


def test_an_error_is_a_json_document_too(user):
    assert "has no function" in user.json("build", "work:nope", expect=2)["error"]["message"]


def test_a_commands_own_json_flag_is_not_ours(user):
    assert "--nodes" in user.refused("exec", "--nodes", 0, "--", "tool", "--json")


def test_a_handler_that_exits_cleanly_when_stopped_is_no_success(user):
    main = "import signal, sys, time\ndef run():\n    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n    time.sleep(999)"
    assert (
        user.write({"main.py": main}).json("run", "main:run", "--time", "2s", expect=3)["state"]
        == "timeout"
    )


def test_a_thread_that_never_ends_does_not_hide_the_exception(user):
    main = "import threading, time\ndef run():\n    threading.Thread(target=time.sleep, args=(999,)).start()\n    1 / 0"
    assert (
        user.write({"main.py": main}).json("run", "main:run", expect=1)["error"]["type"]
        == "ZeroDivisionError"
    )


def test_a_purged_run_is_named_as_such(user):
    shutil.rmtree(user.json("run", "work:echo")["folder"])
    for command in ("result", "logs", "pull"):
        assert "purged" in user.refused(command, expect=3)


def test_setup_lines_as_people_write_them(user, tmp_path):
    setup = [
        "# a comment",
        "(sleep 20 &)",
        "true &",
        "if true; then",
        "export A=1 # and another",
        "fi",
    ]
    profile = f"[tool.bundle.clusters.local]\nsetup = {setup}\nroot = '$SCRATCH/b'"
    user.write({"pyproject.toml": profile})
    job = user.json("run", "work:variables", "--arg", "names=['A']", env={"SCRATCH": str(tmp_path)})
    assert (job["result"], job["folder"]) == ({"A": "1"}, f"{tmp_path}/b/runs/{job['job']}")
    assert "$SCRATCH" in user.refused("run", expect=3)


def test_a_setup_line_that_fails_in_the_job_leaves_no_secret(user):
    user.write(
        {"pyproject.toml": "[tool.bundle.clusters.local]\nsetup = ['false']\ninstall = 'job'"}
    )
    folder = Path(
        user.json("run", "work:echo", "--secret", "KEY", "--detach", env={"KEY": "x"})["folder"]
    )
    eventually(lambda: not (folder / "secrets.json").exists(), 10)
    assert not (folder / "calls/0/STARTED").exists()
