"""What the test cluster cannot produce on demand. The rest is tested against Slurm itself."""

import re

import pytest

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Failure, Outcome, Started
from bundle_runner.supervision.allocation import this_allocation
from bundler.backends.batch.slurm.scheduler import Slurm
from bundler.backends.capacity import doubt_default
from bundler.backends.scheduler import NodeGroup, Report, SchedulerJobId, Unanswered
from bundler.config.resources import Resources
from bundler.jobs.status import Traces, judge
from bundler.transport.base import Reply

TICKETS = [SchedulerJobId("7", "ours")]
KILLED = Outcome("lost", Failure("killed", "it was ended by SIGKILL"))


def test_the_dry_run_prints_the_script_and_connects_to_nothing(user):
    user.write(
        {
            "main.py": "def run(): pass",
            "pyproject.toml": "[tool.bundle.clusters.curnagl]\nhost = '127.0.0.1:1'",
        }
    )
    flags = "--cluster curnagl --nodes 2 --gpus 1 --cpus 4 --mem 1.5G --time 26h --option exclusive --dry-run"
    script = user.bundle("ship", "main:run", *flags.split()).stdout
    wanted = "partition=gpu nodes=2 cpus-per-task=4 gres=gpu:1 mem=1536M time=1-02:00:00 exclusive"
    assert set(wanted.split()) <= set(re.findall(r"(?m)^#SBATCH --(.*)", script))
    assert "module load gcc/13.2.0 python/3.12.1 cuda/12.6.2" in script
    assert "srun" in script
    assert "<ROOT>" in script


@pytest.mark.parametrize(
    ("output", "job"), [("17\n", "17"), ("Quota: 80%\n17;alps\nBye 2\n", "17;alps")]
)
def test_the_id_is_found_among_banners(output, job):
    assert Slurm().submitted(Reply(0, output)) == job


def test_an_id_is_not_made_up():
    with pytest.raises(HostError, match="rejected"):
        Slurm().submitted(Reply(0, "Quota: 80\n"))


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("OUT_OF_MEMORY", "out_of_memory"),
        ("NODE_FAIL", "lost"),
        ("COMPLETING", "running"),
        *((n, "pending") for n in ("EXPEDITING", "RESV_DEL_HOLD", "SPECIAL_EXIT", "REQUEUE_FED")),
        ("A_FUTURE_STATE", "running"),
    ],
)
def test_queue_states(name, state):
    reports = (
        Slurm()
        .ask_queue(TICKETS)
        .parse(Reply(0, f"7|{name}|None|N/A|n1|cpu|cpu=1|1:00|/runs/ours\n"))
    )
    assert reports["7"].state == state


def test_a_forgotten_job_differs_from_a_silent_controller():
    parse = Slurm().ask_queue(TICKETS).parse
    assert parse(Reply(1, "slurm_load_jobs error: Invalid job id specified")) == {}
    assert parse(Reply(1, "slurm_load_jobs error: Socket timed out on send/recv operation")) is None


def test_accounting_may_answer_or_be_off():
    parse = Slurm().ask_history(TICKETS).parse
    assert parse(Reply(0, "7|CANCELLED by 1000|/runs/ours\n"))["7"].state == "cancelled"
    assert parse(Reply(1, "Slurm accounting storage is disabled")) == {}


@pytest.mark.parametrize(
    ("outcome", "report", "state"),
    [
        (Outcome("succeeded"), Report("lost"), "succeeded"),
        (None, Report("succeeded"), "lost"),
        (None, Report("lost"), "lost"),
        (None, Report("unknown"), "unknown"),
        (KILLED, Report("running"), "running"),
        (KILLED, Report("out_of_memory"), "out_of_memory"),
        (KILLED, Report("failed"), "lost"),
    ],
)
def test_the_run_directory_is_the_truth_and_the_scheduler_explains_the_rest(outcome, report, state):
    assert judge(Traces(outcome, Started("node1")), report).state == state


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--option out=x", "cannot be passed"), ("--gpus 2 --option gres=gpu:1", "contradicts")],
)
def test_an_option_never_overrides_a_flag(user, flags, expected):
    user.write({"main.py": "def run(): pass"})
    assert expected in user.refused(
        "ship", "main:run", "--cluster", "curnagl", "--dry-run", *flags.split()
    )


def test_partitions_as_real_sites_have_them():
    output = "Welcome\ngpu*|7|48|515000|gpu:a100:2(S:0,1),gpu:t4:1,mps:100|3-00:00:00\nlong|1|8|1000|(null)|infinite\n"
    assert Slurm().ask_capacity().parse(Reply(0, output)) == [
        NodeGroup("gpu", 7, 48, 515000, 3, 259200, True, {"a100": 2, "t4": 1}),
        NodeGroup("long", 1, 8, 1000, 0),
    ]


def test_a_request_that_only_another_partition_can_grant_is_doubted():
    groups = [NodeGroup("cpu", 4, 8, 1000, 0, is_default=True), NodeGroup("gpu", 1, 8, 1000, 2)]
    assert "use --partition gpu" in doubt_default(Resources(gpus=1), groups)
    assert doubt_default(Resources(gpus=1, partition="gpu"), groups) is None
    assert doubt_default(Resources(cpus=8), groups) is None


def test_a_preempted_job_that_comes_back_has_not_ended_in_between():
    def state(name, traces, retries=1):
        reply = Reply(0, f"7|{name}|None|N/A|n1|cpu|cpu=1|1:00|/runs/ours\n")
        return judge(traces, Slurm().ask_queue(TICKETS).parse(reply)["7"], retries).state

    begun, done = Traces(started=Started("n1")), Traces(Outcome("succeeded"), Started("n1"))
    seen = [state(name, begun) for name in ("RUNNING", "PREEMPTED", "PENDING", "RUNNING")]
    assert [*seen, state("COMPLETED", done)] == [
        "running",
        "pending",
        "pending",
        "running",
        "succeeded",
    ]
    assert state("PREEMPTED", begun, retries=0) == "lost"


def test_an_id_that_now_belongs_to_another_job_is_not_ours():
    row = "7|RUNNING|None|N/A|n1|cpu|cpu=1|1:00|/home/me/other\n"
    assert Slurm().ask_queue(TICKETS).parse(Reply(0, row)) == {}
    assert Slurm().ask_history(TICKETS).parse(Reply(0, "7|FAILED|/home/me/other\n")) == {}


def test_the_log_of_25_05():
    line = "[2026-01-01T00:00:00.000] error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Terminated ***"
    assert Slurm().state_from_log(f"{line}\n").state == "cancelled"


def test_an_unconfigured_sbatch_is_not_blamed_on_the_job():
    said = "sbatch: error: resolve_ctls_from_dns_srv: res_nsearch error: Unknown host\nsbatch: fatal: Could not establish a configuration source"
    with pytest.raises(HostError, match="SLURM_CONF"):
        Slurm().submitted(Reply(1, said))


@pytest.mark.parametrize(
    ("profile", "flags", "wanted", "unwanted"),
    [
        ("", "--gpus a100:2 --option gres=lscratch:10", "gres=gpu:a100:2,lscratch:10", "mem"),
        ("", "--option gres=gpu:a100:2 --per gpu", "partition=gpu gres=gpu:a100:2", "mem"),
        ("", "--mem all", "mem=0", "gres"),
        ("gpu_request = 'gpus-per-node'", "--gpus a100:2", "gpus-per-node=a100:2", "gres"),
        ("gpu_request = 'none'", "--gpus 2", "partition=gpu", "gres gpus-per-node"),
        ("mem_request = 'cpu'", "--mem 8G --cpus 4", "mem-per-cpu=2048M", "mem"),
        ("mem_request = 'none'", "--mem 8G", "nodes=1", "mem mem-per-cpu"),
        ("", "--tasks 2 --per task --cpus 4", "ntasks-per-node=2 cpus-per-task=2", "gres"),
        ("", "--option signal=B:USR1@60", "nodes=1", "signal"),
        ("", "--option signal=CONT@60", "signal=CONT@60", "gres"),
        ("resources.gpu_type = 'a100'", "--option gres=gpu:v100:1", "gres=gpu:v100:1", "mem"),
    ],
)
def test_resources_as_sites_want_them(user, profile, flags, wanted, unwanted):
    user.write(
        {
            "main.py": "def run(): pass",
            "pyproject.toml": f"[tool.bundle.clusters.curnagl]\n{profile}",
        }
    )
    script = user.bundle(
        "ship", "main:run", "--cluster", "curnagl", "--dry-run", *flags.split()
    ).stdout
    options = set(re.findall(r"(?m)^#SBATCH --(.*)", script))
    assert set(wanted.split()) <= options
    assert not {option.partition("=")[0] for option in options}.intersection(unwanted.split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpus a100", "a100:2"),
        ("--signal KILL", "USR1"),
        ("--per task", "needs --tasks"),
        ("--tasks 2", "add --per task"),
        ("--tasks 2 --per task --cpus 3", "multiple of 2"),
    ],
)
def test_a_wrong_shape_is_refused_before_any_login(user, flags, expected):
    user.write({"main.py": "def run(): pass"})
    assert expected in user.refused(
        "ship", "main:run", "--cluster", "curnagl", "--dry-run", *flags.split()
    )


@pytest.mark.parametrize(
    ("reason", "is_for_ever"),
    [
        ("QOSMinGRES", True),
        ("QOSNotAllowed", True),
        ("AssocMaxCpuPerJobLimit", True),
        ("QOSMaxJobsPerUserLimit", False),
        ("AssocGrpGRES", False),
    ],
)
def test_which_reasons_no_waiting_will_change(reason, is_for_ever):
    row = f"7|PENDING|{reason}|N/A||cpu|cpu=1|1:00|/runs/ours\n"
    report = Slurm().ask_queue(TICKETS).parse(Reply(0, row))["7"]
    assert (report.never_starts, "never start" in report.detail) == (is_for_ever, is_for_ever)


@pytest.mark.parametrize(
    "why",
    [
        "Connection reset by peer",
        "Communication receive failure",
        "Zero Bytes were transmitted or received",
    ],
)
def test_a_controller_that_goes_away_has_not_rejected_the_job(why):
    with pytest.raises(Unanswered):
        Slurm().submitted(Reply(1, f"sbatch: error: Batch job submission failed: {why}"))


def test_memory_that_no_variable_names_is_read_from_what_was_granted(monkeypatch):
    """As under DefMemPerGPU."""
    variables = Slurm.capabilities.variables
    monkeypatch.setenv(variables.granted, "cpu=8,mem=64G,node=2,gres/gpu=2")
    spec = rundir.RunSpec("id", "root", "code", (), variables=variables)
    assert this_allocation(spec, rundir.Array((0,))).mem_mib == 32 * 1024
