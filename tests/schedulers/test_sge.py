"""What qsub is given, and the answers that the test cluster does not readily produce."""

import subprocess
from dataclasses import replace

import pytest

from bundle_runner.errors import BundleError, HostError
from bundler.backends.batch.sge import GridEngine
from bundler.backends.batch.sge.options import GridEngineSettings
from bundler.backends.scheduler import Dependency, Report, SchedulerJobId, Task, Unanswered
from bundler.config.resources import Resources
from bundler.transport.base import Reply

TASK = Task("ab", "train:fit", "/runs/ab", ("python3", "runner.pyz"), Resources(), (), (), False)
TICKETS = [SchedulerJobId("7", "ab")]
NAME = f"train_fit.{TASK.marker}"
SILENCE = 'unable to send message to qmaster using port 6444 on host "login": got send error'


def options(settings=None, task=TASK, **resources):
    plan = GridEngine(settings).plan(replace(task, resources=Resources(**resources)))
    return " ".join(plan.submit.argv)


def qstat(*rows):
    jobs = "".join(
        f"<job_list state='x'><JB_job_number>{number}</JB_job_number><JB_name>{name}</JB_name>"
        f"<state>{state}</state>{more}</job_list>"
        for number, name, state, more in rows
    )
    return Reply(0, f"Welcome\n<job_info xmlns:xsd='x'><queue_info></queue_info>{jobs}</job_info>")


def qacct(name=NAME, failed="0", status="0"):
    fields = {"jobname": name, "jobnumber": 7, "taskid": "undefined"}
    fields |= {"failed": failed, "exit_status": status}
    return "=====\n" + "".join(f"{key:13}{value}   \n" for key, value in fields.items())


def test_resources_go_by_the_sites_names():
    asked = {"cpus": 3, "mem": "1G", "gpus": 2, "time": "1h", "partition": "a.q", "account": "p"}
    usual = options(**asked)
    assert "-q a.q -P p -l h_rt=3660 -l mem_free=342M -l gpu=2 -r n" in usual
    assert "-pe smp 3" in usual
    own = options(GridEngineSettings("threads", None, "h_rss", "host", "cards"), **asked)
    assert "-l h_rss=1024M -l cards=2" in own
    assert "-pe threads 3" in own


def test_an_array_and_its_dependencies():
    after = (Dependency("5", "succeeded"), Dependency("6", "ended"))
    task = replace(TASK, elements=9, throttle=2, after=after)
    assert "-t 1-9 -tc 2 -hold_jid 5,6" in options(task=task)


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"nodes": 2}, "parallel environments"),
        ({"nodes": 2, "gpus": 1}, "--gpus"),
        ({"nodes": 2, "retries": 1}, "--retries"),
        ({"options": {"sync": "y"}}, "--option sync=y"),
        ({"options": {"l": ""}}, "--option l "),
        ({"options": {"V": "x"}}, "--option V=x"),
    ],
)
def test_what_qsub_cannot_be_given_is_refused(resources, words):
    with pytest.raises(BundleError, match=words):
        options(**resources)


@pytest.mark.parametrize(
    ("status", "retries", "seen"), [(99, 0, 1), (100, 1, 1), (75, 0, 75), (75, 1, 99), (0, 1, 0)]
)
def test_only_a_requeue_ends_with_a_status_that_grid_engine_acts_on(
    tmp_path, status, retries, seen
):
    runner, asked = ("sh", "-c", f"exit {status}"), Resources(retries=retries)
    task = replace(TASK, folder=str(tmp_path), runner=runner, resources=asked)
    assert subprocess.run(["bash", "-c", GridEngine().plan(task).script]).returncode == seen


def test_fewer_hosts_than_were_asked_for_start_nothing(tmp_path):
    (tmp_path / "hosts").write_text("node1 1 a.q@node1 UNDEFINED\nnode1 1 b.q@node1 UNDEFINED\n")
    task = replace(TASK, folder=str(tmp_path), resources=Resources(nodes=2), on_every_node=True)
    script = GridEngine(GridEngineSettings(multi_node_pe="mpi")).plan(task).script
    variables = {"PE_HOSTFILE": str(tmp_path / "hosts"), "PE": "mpi", "PATH": "/usr/bin:/bin"}
    done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 3
    assert "asked for 2 nodes, and mpi gave it 1" in done.stderr


def test_silence_is_neither_a_rejection_nor_an_empty_queue():
    with pytest.raises(Unanswered):
        GridEngine().submitted(Reply(1, SILENCE))
    read = GridEngine().ask_queue(TICKETS).parse
    assert read(Reply(0, SILENCE)) is None
    assert read(qstat()) == {}


def test_elements_count_from_zero_and_a_reused_id_is_not_ours():
    read = GridEngine().ask_queue(TICKETS).parse
    running = (7, NAME, "Rr", "<queue_name>a.q@n1</queue_name><tasks>1</tasks>")
    assert read(qstat(running, (7, NAME, "Rq", "<tasks>2</tasks>"))) == {
        "7_0": Report("running", "on n1", "queue=a.q"),
        "7_1": Report("pending"),
    }
    assert read(qstat((7, "another", "r", ""))) == {}


def test_a_submission_is_found_by_its_marker():
    reply = qstat((6, f"{NAME}1", "qw", ""), (7, NAME, "qw", ""))
    assert GridEngine().ask_marked(TASK.marker).parse(reply) == "7"


@pytest.mark.parametrize(
    ("output", "states"),
    [
        ("error: job id 7 not found", []),
        (qacct(name="another"), []),
        (qacct(status="3"), ["failed"]),
        (qacct(failed="37  : qmaster enforced h_rt, h_cpu, or h_vmem limit"), ["lost"]),
        (qacct(failed="25  : rescheduling", status="99") + qacct(), ["succeeded"]),
    ],
)
def test_a_job_that_left_the_queue_succeeded_only_if_accounting_says_so(output, states):
    reports = GridEngine().ask_history(TICKETS).parse(Reply(0, output))
    assert [report.state for report in reports.values()] == states


def test_a_pattern_in_a_record_never_reaches_qdel():
    with pytest.raises(HostError, match="no Grid Engine id"):
        GridEngine().cancel(SchedulerJobId("*", "ab"))
