"""What bsub is given, and the answers that LSF's stand-in does not produce."""

import json
import subprocess
from dataclasses import replace

import pytest

from bundle_runner.errors import BundleError, HostError
from bundler.backends.batch.lsf import Lsf
from bundler.backends.scheduler import Dependency, Report, SchedulerJobId, Task, Unanswered
from bundler.config.resources import Resources
from bundler.transport.base import Reply

TASK = Task("ab", "train:fit", "/runs/ab", ("python3", "runner.pyz"), Resources(), (), (), False)
TICKETS = [SchedulerJobId("7", "ours")]


def options(scheduler=None, task=TASK, **resources):
    argv = (scheduler or Lsf()).plan(replace(task, resources=Resources(**resources))).submit.argv
    return " ".join(argv[argv.index("bsub") + 1 : -1])


def bjobs(*records):
    return json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=1)


def test_the_dry_run_shows_bsubs_options_and_connects_to_nothing(user):
    profile = "[tool.bundle.clusters.site]\nhost = '127.0.0.1:1'\nscheduler = 'lsf'"
    user.write({"main.py": "def run(): pass", "pyproject.toml": profile})
    flags = "--cluster site --nodes 2 --cpus 4 --gpus 1 --mem 1.5G --time 26h10s --partition long --account p1 --constraint avx2 --option exclusive --option gpu=mode=shared --dry-run"
    plan = user.json("ship", "main:run", *flags.split())
    wanted = "-q long -P p1 -n 8 -R select[avx2] -R span[ptile=4] -R rusage[mem=1536MB/host] -M 1536MB -gpu num=1:mode=shared -W 1561 -o lsf.log -rn -x -hl"
    assert wanted in " ".join(plan["submit"])
    assert "blaunch" in plan["script"]
    assert "--qos" in user.refused("ship", "main:run", "--cluster", "site", "--qos", "high")


def test_memory_is_divided_where_the_site_counts_it_per_slot():
    assert "-R rusage[mem=342MB] -M 342MB" in options(Lsf("slot"), mem="1G", cpus=3)


def test_an_array_and_its_dependencies():
    after = (Dependency("5", "succeeded"), Dependency("6", "ended"), Dependency("4", "started"))
    given = options(task=replace(TASK, entry="ls [a]*", elements=9, throttle=2, after=after))
    assert given.startswith("-J ls _a__[1-9]%2 ")
    assert given.endswith("-w done(5) && ended(6) && started(4) -ti")


def test_a_folders_name_stays_text(tmp_path):
    folder = tmp_path / "it's $(x) %J"
    folder.mkdir()
    (folder / "job.sh").write_text("echo ran")
    subprocess.run(Lsf().plan(replace(TASK, folder=str(folder))).submit.argv[-1], shell=True)
    assert (folder / "job.log").read_text() == "ran\n"


@pytest.mark.parametrize(
    ("resources", "complaint"),
    [
        ({"name": "a[1-9]"}, "misread"),
        ({"options": {"W": "5"}}, "cannot be passed"),
        ({"options": {"m": ""}}, "needs a value"),
        ({"options": {"exclusive": "user"}}, "takes no value"),
        ({"options": {"gpu": "mode=shared"}}, "--gpus"),
    ],
)
def test_what_bsub_would_misread_is_refused(resources, complaint):
    with pytest.raises(BundleError, match=complaint):
        options(**resources)


def test_the_answers_of_bsub():
    said = "Memory is set to 2G <1>\nJob <17> is submitted to default queue <normal>.\nBye\n"
    assert Lsf().submitted(Reply(0, said)) == "17"
    with pytest.raises(Unanswered):
        Lsf().submitted(Reply(255, "batch system daemon not responding ... still trying"))
    with pytest.raises(HostError, match="PATH"):
        Lsf().submitted(Reply(127, "env: 'bsub': No such file or directory"))


@pytest.mark.parametrize(
    ("fields", "report"),
    [
        ({"STAT": "RUN", "EXEC_HOST": "2*a:2*b", "QUEUE": "q", "SLOTS": "4"}, Report("running", "on a,b", "queue=q slots=4")),
        ({"STAT": "PEND", "PEND_REASON": "No slots;\n Closed;"}, Report("pending", "No slots; Closed")),
        ({"STAT": "SSUSP"}, Report("running", "LSF has suspended it")),
        ({"STAT": "UNKWN"}, Report("unknown", "LSF has lost touch with its host")),
        ({"STAT": "NEWER"}, Report("running")),
        ({"STAT": "EXIT", "EXIT_CODE": "-"}, Report("failed", "LSF says EXIT")),
        ({"STAT": "EXIT", "EXIT_REASON": "job killed by owner"}, Report("cancelled", "LSF says job killed by owner")),
        ({"STAT": "EXIT", "EXIT_REASON": "TERM_PREEMPT"}, Report("lost", "LSF says TERM_PREEMPT", may_return=True)),
    ],
)  # fmt: skip
def test_states(fields, report):
    output = bjobs({"JOBID": "7", "JOBINDEX": "3", **fields}).replace("\\n", "\n")
    assert Lsf().ask_queue(TICKETS).parse(Reply(0, f"Welcome {{you}}\n{output}")) == {"7_2": report}


@pytest.mark.parametrize(
    ("output", "reports"),
    [
        ("Job <7> is not found", {}),
        (bjobs({"JOBID": "7", "ERROR": "Job <7> is not found"}), {}),
        (bjobs({"JOBID": "7", "ERROR": "Internal library call error"}), None),
        ("LSF is down. Please wait ...", None),
    ],
)
def test_silence_is_not_absence(output, reports):
    assert Lsf().ask_queue(TICKETS).parse(Reply(255, output)) == reports


def test_the_history_tells_of_a_jobs_last_run():
    output = """
Job <7[1]>, Job Name <a[1]>, User <me>, Command <x>
Mon Mar  2 10:00:00: Exited with exit code 75. The CPU time used is 1.0 seconds;
Mon Mar  2 10:00:01: Pending: Requeued job is waiting for rescheduling;
Mon Mar  2 10:00:09: Done successfully. The CPU time used is 1.0 seconds;
------------------------------------------------------------------------------

Job <7[2]>, Job Name <a[2]>, User <me>, Command <x>
Mon Mar  2 10:00:00: Completed <exit>; TERM_RUN
                     LIMIT: job killed;

Job <7[3]>, Job Name <a[3]>, User <me>, Command <x>
Mon Mar  2 10:00:00: Dispatched to <a>;
"""
    reports = Lsf().ask_history(TICKETS).parse(Reply(0, output))
    assert {key: each.state for key, each in reports.items()} == {
        "7_0": "succeeded",
        "7_1": "timeout",
    }


def test_a_lost_submission_is_found_by_its_mark():
    question = Lsf().ask_marked(TASK.marker)
    assert TASK.marker in options().split()
    assert question.parse(Reply(0, bjobs({"JOBID": "10"}, {"JOBID": "9"}))) == "9"
    assert question.parse(Reply(255, "No job found")) is None


@pytest.mark.parametrize("id", ["0", "", "-u"])
def test_bkill_never_gets_an_id_that_means_other_jobs(id):
    with pytest.raises(HostError):
        Lsf().cancel(SchedulerJobId(id, "ours"))
