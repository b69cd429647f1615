"""Debian's Grid Engine, whose daemons run on the test cluster's hosts for this module only."""

import re
import subprocess
from textwrap import indent

import pytest

from tests.backends.conformance import SLEEPER, Conformance
from tests.support import CHECKOUT
from tests.support.user import eventually


@pytest.fixture(scope="module")
def sge(lab):
    try:
        subprocess.run(lab.command("sge", "start"), cwd="/", check=True)
        yield
    finally:
        subprocess.run(lab.command("sge", "stop"), cwd="/", check=True)


def configure(lab, user, **settings):
    base = {"cpu_partition": "''", "gpu_partition": "''", "gpu_options": "{}"}
    backend = "{ multi_node_pe = 'mpi-{cpus}' }"
    return lab.configure(user, scheduler="'sge'", backend=backend, **base, **settings)


@pytest.fixture
def site(lab, sge, laptop):
    return configure(lab, laptop)


class TestGridEngine(Conformance):
    backend = "sge"


def test_each_host_has_its_rank_in_a_root_with_an_odd_name(lab, site):
    configure(lab, site, runs_root='"~/it\'s a,b;c"')
    source = "import os\ndef run(): return os.uname().nodename, os.environ['RANK']"
    flags = ["--nodes", 2, "--cpus", 2, "--mem", "100M", "--per", "node", "--name", "1 a/b:c"]
    job = site.write({"main.py": source}).json("ship", "main:run", *flags)
    hosts, ranks = zip(*job["result"], strict=True)
    assert (sorted(hosts), ranks) == (["node1", "node2"], ("0", "1"))


def test_a_qsub_script_keeps_its_header(site):
    script = """
        #$ -cwd -N fit -t 3-5:2 -pe smp 2 -l h_rt=0:05:00 -j y -o logs/$JOB_NAME.$TASK_ID
        cd $SGE_O_WORKDIR
        echo $SGE_TASK_ID of $SGE_TASK_LAST on $NSLOTS in $PE
    """
    site.write({"job.qsub": script}).bundle("ship", "job.qsub", "--pull")
    logs = {file.name: file.read_text() for file in (site.folder / "logs").iterdir()}
    assert logs == {f"fit.{n}": f"{n} of 5 on 2 in smp\n" for n in (3, 5)}


def test_a_requeue(site):
    source = """
        import bundler
        def run():
            return bundler.context().attempt or bundler.context().requeue()
    """
    assert site.write({"main.py": source}).json("ship", "main:run", "--retries", 1)["result"] == 1


def test_a_deleted_job_is_torn_down_and_its_dependent_is_never_called(lab, site):
    configure(lab, site, teardown="['echo torn down']")
    site.write({"main.py": SLEEPER})
    first = site.json("ship", "main:run", "--cpus", 2, "--gpus", 1, "--detach")["job"]
    second = site.json("ship", "work:echo", "--after", first, "--detach")["job"]
    eventually(lambda: "asleep" in site.bundle("logs", first).stdout, pause=0.5)
    assert "depends on" in site.bundle("status", second).stdout
    lab.shell("login", f"qdel '*{first}*'")
    assert site.json("result", second, expect=3)["state"] == "cancelled"
    assert site.json("result", first, expect=3)["state"] == "lost"
    assert "torn down" in site.bundle("logs", first).stdout


def test_a_job_in_the_error_state_fails_with_the_reason_and_leaves_the_queue(lab, site):
    job = site.json("ship", "work:echo", "--option", "h", "--detach")["job"]
    [folder] = (lab.folder / "home/alice/.bundle").glob(f"runs/{job}")
    lab.shell("login", f"qalter -o {folder}/missing/log '*{job}*' && qrls '*{job}*'")
    assert "missing/log" in site.refused("result", job, expect=3)
    assert job not in "".join(lab.shell("login", "qstat -xml"))
    assert site.json("status", job, expect=None)["state"] == "failed"


def test_a_request_that_no_queue_can_grant_is_rejected(site):
    said = site.refused("ship", "work:echo", "--cpus", 5, expect=3)
    assert "no suitable queues" in said
    assert "ask for less" in said


def test_the_back_end_that_the_guide_builds_runs_a_job(lab, site, tmp_path):
    guide = (CHECKOUT / "docs/guides/adding-a-back-end.md").read_text()
    *module, _its_test = re.findall(r"^```py\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    module = [indent(block, "    ") if block.startswith("def ") else block for block in module]
    metadata = "../plugin/mini-1.dist-info"
    site.write(
        {
            "../plugin/bundle_mini.py": "\n".join(module),
            f"{metadata}/METADATA": "Metadata-Version: 2.1\nName: mini\nVersion: 1\n",
            f"{metadata}/entry_points.txt": "[bundler.backends]\nmini = bundle_mini:MiniBackend\n",
        }
    )
    lab.configure(site, scheduler="'mini'", cpu_partition="''")
    found = {"PYTHONPATH": str(tmp_path / "plugin")}
    assert site.json("ship", "work:echo", "--arg", "label=a", env=found)["result"] == [None, "a"]
