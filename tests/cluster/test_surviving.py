"""Interruptions on the real Slurm, and what is said of them when it has no memory of the job."""

import sys

import pexpect
import pytest

from tests.cluster.conftest import FORGETFUL
from tests.support.user import eventually, read_until


def test_a_training_loop_finishes_across_three_time_limits(laptop):
    done = laptop.bundle(
        "ship", "surviving:train", "--arg", "epochs=21", "--time", "4s", "--retries", 9
    )
    assert int(done.stdout) >= 3
    assert "attempt 0 from epoch 0" in done.stderr
    assert "attempt 1 from epoch 0" not in done.stderr
    assert "requeued after its time limit" in done.stderr


def test_a_preempted_job_is_warned_and_requeued_with_its_whole_log(lab, laptop):
    shipping = laptop.start(
        "ship",
        "surviving:until_warned",
        "--retries",
        1,
        "--time",
        "2m",
        "--option",
        "nodelist=node1",
    )
    assert "False" in read_until(shipping.stderr, "first attempt")
    lab.shell("login", "srun -p urgent -w node1 -c 4 true")
    output, log = shipping.communicate()
    assert output == "saved in time\n"
    assert "attempt 2 starts" in log


def test_running_out_of_memory_is_named_even_once_slurm_has_forgotten(laptop, wrapping, tmp_path):
    job = laptop.json(
        "ship", "surviving:hoard", "--mem", "300M", "--option", "acctg-freq=task=1", expect=3
    )
    assert job["state"] == "out_of_memory"
    assert "--mem" in job["error"]["hint"]
    with wrapping("squeue", FORGETFUL):
        found = laptop.json(
            "status",
            job["job"],
            "--cluster",
            "curnagl",
            env={"BUNDLE_HOME": str(tmp_path / "other")},
        )
    assert found["state"] == "out_of_memory"


def test_a_dead_node_and_the_job_that_depended_on_it(lab, laptop, wrapping):
    job = laptop.json(
        "ship", "work:wait_for", "--arg", "gate=/never", "--option", "nodelist=node2", "--detach"
    )["job"]
    follower = laptop.json("ship", "work:echo", "--after", job, "--detach")["job"]
    eventually(lambda: "waiting as" in laptop.bundle("logs", job).stdout)
    assert "jobs that it depends on" in laptop.json("status", follower)["detail"]
    lab.power_cycle("node2")
    assert "node failed" in laptop.json("result", job, expect=3)["error"]["message"]
    with wrapping("squeue", FORGETFUL):
        assert (
            "process on node2 ended without recording"
            in laptop.json("status", job)["error"]["message"]
        )
        # Slurm cancels the follower, and records that, a moment later.
        error = eventually(lambda: laptop.json("status", follower).get("error"))
        assert f"job {job}, which did not succeed" in error["message"]


def test_a_job_that_is_killed_just_after_it_succeeded_is_named_to_its_follower(lab, laptop):
    gate = lab.folder / "home/alice/gate-killed"
    lab.configure(laptop, teardown="['kill -KILL $$']")
    job = laptop.json("ship", "work:wait_for", "--arg", f"gate={gate}", "--detach")["job"]
    lab.configure(laptop).bundle("ship", "work:echo", "--after", job, "--detach")
    gate.touch()
    assert "succeeded and then was killed" in laptop.json("result", expect=3)["error"]["message"]
    assert laptop.json("retry")["state"] == "succeeded"


@pytest.mark.parametrize("squeue_sees_it", [True, False])
def test_sbatch_queues_the_job_and_says_that_it_timed_out(lab, laptop, wrapping, squeue_sees_it):
    """The partition is a hidden one."""
    hide = "" if squeue_sees_it else "--comment=hidden"
    script = f"""[ -e ~/front/done ] && exec /usr/bin/sbatch "$@"
        touch ~/front/done; /usr/bin/sbatch {hide} "$@" >/dev/null
        echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation'; exit 1"""
    with wrapping("sbatch", script) as home:
        tally = home / f"tally{squeue_sees_it}"
        assert (
            laptop.json(
                "ship",
                "surviving:counted",
                "--arg",
                f"tally={tally}",
                "--arg",
                "lines=50",
                "--partition",
                "urgent",
            )["result"]
            == tally.name
        )
    assert tally.read_text() == "0\n"


def test_a_waiting_job_says_when_it_is_expected(laptop):
    job = laptop.json("ship", "work:echo", "--option", "begin=2099-01-02T03:04", "--detach")["job"]
    assert (
        "its start time has not come; expected to start at 2099-01-02 03:04"
        in laptop.json("status")["detail"]
    )
    laptop.bundle("cancel", job)


def test_another_laptop_finds_a_job_and_retries_it_with_more(laptop, tmp_path):
    job = laptop.json("ship", "surviving:train", "--arg", "epochs=12", "--time", "4s", expect=3)
    assert job["state"] == "timeout"
    other = {"BUNDLE_HOME": str(tmp_path / "other")}
    assert "--cluster" in laptop.refused("status", job["job"], env=other)
    assert job["job"] in laptop.bundle("jobs", "--cluster", "curnagl", env=other).stdout
    laptop.write({"surviving.py": "raise SystemExit('edited since')"})
    again = laptop.json("retry", job["job"], "--time", "5m", "--cpus", 2, env=other)
    assert (again["result"], again["usage"]["cpus"]) == (1, 2)
    assert "attempt 1 from epoch 0" not in laptop.bundle("logs", job["job"]).stdout


def test_one_question_covers_all_jobs_and_25_calls_fit_arrays_of_10(laptop, wrapping):
    with wrapping("squeue", 'echo "$*" >>~/front/asked; exec /usr/bin/squeue "$@"') as home:
        done = laptop.script("""
            import bundler, time
            square = bundler.remote(lambda x: x * x)
            held = [square.options(options={"hold": True}).submit(n) for n in range(3)]
            calls = square.map(range(25))
            print(list(calls) == [n * n for n in range(25)], len(calls._handle.record.tickets))
            started = time.monotonic()
            while time.monotonic() < started + 2:
                assert {job.status() for job in held} == {"pending"}
            print([job.cancel() for job in held], held[0]._handle.record.ticket, held[2]._handle.record.ticket)
        """)
        asked = [
            line for line in (home / "front/asked").read_text().splitlines() if "--jobs" in line
        ]
    first, last = done.stdout.split()[-2:]
    asked_about = [line.partition("--jobs=")[2].split(",") for line in asked]
    assert done.stdout.startswith("True 3\n[True, True, True]")
    # A cancellation first asks about its own job alone.
    assert all(last in jobs for jobs in asked_about if first in jobs and jobs != [first])
    assert (asked_about.count([first]), all("--me" in line for line in asked)) == (1, True)
    assert len(asked) < 25


def test_exec_and_shell_have_the_bundles_environment(laptop):
    laptop.write(
        {"tool.py": "import sys, sklearn, work\nprint('ran', sys.argv[1:], sklearn.__version__)"}
    )
    assert (
        "ran ['a b', '$HOME'] 1.9.1"
        in laptop.bundle("exec", "--", "python", "tool.py", "a b", "$HOME").stdout
    )
    assert "status 7" in laptop.refused("exec", "hostname | grep -q node && exit 7", expect=1)
    command, *arguments = laptop.argv("shell", "work:echo", "--gpus", 1)
    shell = pexpect.spawn(
        command, arguments, cwd=laptop.folder, encoding="utf-8", timeout=120, dimensions=(31, 97)
    )
    shell.expect(r"alice@node\d")
    shell.sendline(
        "stty size; python -c 'import work, os; print(work.echo(6) * 7, os.environ[\"CUDA_VISIBLE_DEVICES\"])'"
    )
    shell.expect(r"31 97[\s\S]*42 0")
    shell.sendline("sleep 600 & exit 5")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 5


def test_the_pipeline_example_runs_on_with_the_laptop_gone(lab, laptop):
    with_gate = lab.shell(
        "login", "sbatch --parsable -N2 -c4 --wrap 'until [ -e open ]; do sleep 0.2; done'"
    )
    last = (
        laptop.copy("examples/pipeline")
        .execute([*laptop.prefix, sys.executable, "pipeline.py"])
        .stdout.strip()
    )
    assert len(lab.shell("login", "squeue -h")) == 3 + len(with_gate)
    lab.shell("login", "touch open")
    eventually(lambda: not lab.shell("login", "squeue -h"), pause=0.5)
    assert laptop.json("result", last)["result"] == {"slope": 3.0, "error": 0.1}
