"""What a header asks for, and what each scheduler is then given."""

import json
import re

import pytest

CONFIG = """
    [clusters.hpc]
    host = "hpc"
    scheduler = "slurm"
    [clusters.hpc.resources]
    mem = "1G"
    account = "ours"
    [clusters.strict]
    host = "hpc"
    scheduler = "slurm"
    mem_request = "cpu"
    gpu_request = "gpus-per-node"
    [clusters.lsf]
    host = "hpc"
    scheduler = "lsf"
    [clusters.sge]
    host = "hpc"
    scheduler = "sge"
"""
OURS = re.compile(r"output=|open-mode|comment|no-requeue")


@pytest.fixture
def planned(user):
    user.write({"../config/bundle/config.toml": CONFIG})

    def plan(header, *flags, cluster="hpc", command=("job.slurm",)):
        user.write({"job.slurm": f"#!/bin/bash\n{header}\nhostname\n"})
        done = user.bundle("ship", "--cluster", cluster, "--dry-run", "--json", *flags, *command)
        return json.loads(done.stdout)

    return plan


def asked(plan):
    options = re.findall(r"(?m)^#SBATCH --(.*)", plan["script"])
    return {each for each in options if not OURS.match(each)} - {"job-name=job.slurm"}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (
            "#SBATCH -N2 -n 6 -c 2 --mem-per-cpu=500 -t 1-2 -A lab # ours\n#SBATCH -G a100:4",
            "nodes=2 ntasks=6 cpus-per-task=2 mem-per-cpu=500 time=1-02:00:00 account=lab gpus=a100:4",
        ),
        (
            "#SBATCH --time 90:30 --part=gpu --gres=gpu:2,lscratch:5 --exclusive --mail-type=END --mail-type FAIL",
            "time=01:31:00 partition=gpu gres=gpu:2,lscratch:5 exclusive mail-type=END,FAIL mem=1024M account=ours",
        ),
        (
            "#SBATCH -t 5 --mem=2G\n\n# a comment\n#SBATCH -t\n#SBATCH 10\n##SBATCH -c 9\n #SBATCH -c 8\ntrue\n#SBATCH -c 7",
            "time=00:10:00 mem=2G account=ours",
        ),
        ("#SBATCH -J 'a b#c' -HO --mem=0 -t UNLIMITED", None),
    ],
)
def test_slurm_is_asked_for_what_the_header_says(planned, header, expected):
    last = {'job-name="a b#c"', "hold", "overcommit", "mem=0", "time=UNLIMITED", "account=ours"}
    assert asked(planned(header)) == (set(expected.split()) if expected else last)


def test_flags_replace_lines_and_empty_ones_drop_them(planned):
    header = "#SBATCH -n 4 --mem-per-cpu=1G --gres=gpu:v100:1 -p theirs -C fast -x n1 -t TIME"
    flags = [
        "--cpus",
        "8",
        "--mem",
        "3G",
        "--gpus",
        "2",
        "--partition",
        "ours",
        "--time",
        "1h",
        "--option",
        "exclude=",
    ]
    assert asked(planned(header, *flags, "--constraint", "")) == {
        *("nodes=1", "ntasks-per-node=4", "cpus-per-task=2", "mem=3072M", "gres=gpu:2"),
        *("partition=ours", "time=01:00:00", "account=ours"),
    }


def test_a_flag_for_nodes_or_tasks_leaves_the_other_counts(planned):
    expected = {"nodes=2", "ntasks=2", "cpus-per-task=2"}
    assert expected < asked(planned("#SBATCH -n 2 -c 2\n#$ - a comment", "--nodes", "2"))
    assert {"ntasks-per-node=1", "cpus-per-task=2"} < asked(
        planned("#SBATCH -n 2 -c 2", "--tasks", "1")
    )


def test_sbatchs_own_options_come_over_the_header(planned):
    command = ("--", "sbatch", "--mem=4G", "-a1-9:4%2", "--export=ALL,A=1", "job.slurm", "-c", "3")
    plan = planned("#SBATCH --mem-per-cpu=1G --array=1-100", command=command)
    assert asked(plan) == {"mem=4G", "array=0-2%2", "account=ours"}
    assert "export A=1\n" in plan["script"]
    assert plan["job_script"].endswith("hostname\n")


def test_the_profile_chooses_the_form_that_its_site_wants(planned):
    plan = planned("#SBATCH -c 2 --mem=4G --gres=gpu:1", cluster="strict")
    assert asked(plan) == {"cpus-per-task=2", "mem-per-cpu=2048M", "gpus-per-node=1"}


BSUB = """#BSUB -J "fit[1-3]%2" -q long -W 1:30 -n 4 -x
#BSUB -R "span[hosts=1] rusage[mem=500] select[avx]" -M 500 -gpu "num=2:mode=shared\""""
QSUB = "#$ -cwd -V -N fit -q long -t 1-3 -tc 2\ntrue\n#$ -l h_rt=1:30:,h_vmem=500M,ssd -pe omp 4"


def test_lsf_and_grid_engine_get_their_own_headers(planned):
    words = " ".join(planned(BSUB, cluster="lsf")["submit"])
    for part in ("-J fit[1-3]%2", "-q long", "-n 4", "-W 90", "-x", "-R select[avx]"):
        assert part in words
    assert "-gpu num=2:mode=shared" in words
    assert "-R rusage[mem=500] -M 500 " in words
    words = " ".join(planned(QSUB, cluster="sge")["submit"])
    for part in ("-q long", "-t 1-3 -tc 2", "h_rt=5460", "-l h_vmem=500M", "-pe omp 4", "-l ssd"):
        assert part in words
    assert "mem_free" not in words


def test_another_schedulers_header_is_translated(planned):
    assert asked(planned(QSUB, "--option", "l=")) == {
        *("job-name=fit", "partition=long", "array=0-2%2", "time=01:30:00", "account=ours"),
        *("cpus-per-task=4", "mem-per-cpu=500M"),
    }
    words = " ".join(planned("#SBATCH -c 2 -t 30 --mail-type=END", cluster="lsf")["submit"])
    assert "-n 2" in words
    assert "-W 30" in words


@pytest.mark.parametrize(
    ("header", "cluster", "said"),
    [
        ("#SBATCH --cpus-per-taks=2", "hpc", "did you mean 'cpus-per-task'"),
        ("#SBATCH --mail=me", "hpc", "ambiguous"),
        ("#SBATCH --time = 10", "hpc", "'10', which is no option"),
        ("#SBATCH -J 'open", "hpc", "not closed"),
        ("#SBATCH --mem=1.5G", "hpc", "no amount of memory"),
        ("#SBATCH --mem=1G --mem-per-cpu=1G", "hpc", "keep one of the two"),
        ("#SBATCH -c $N", "hpc", "no count"),
        ("#SBATCH --array=4-1", "hpc", "not a range"),
        ("#SBATCH --array=1-999999999", "hpc", "over 100,000 tasks"),
        ("#SBATCH hetjob", "hpc", "heterogeneous"),
        ("#SBATCH --test-only", "hpc", "--dry-run"),
        ("#SBATCH --nodelist=n1", "lsf", "drop it with --option nodelist="),
        ("#SBATCH --qos=long", "sge", "--qos '' drops it"),
        ("#SBATCH --x11=all", "local", "--option x11="),
        ("#SBATCH -d afterok:7", "local", "--after"),
        ("#BSUB -w done(7)", "lsf", "--option w"),
        ("#PBS -l walltime=1:00:00", "hpc", "sbatch --ignore-pbs job.slurm"),
    ],
)
def test_what_cannot_be_asked_for_is_refused_with_its_line(user, planned, header, cluster, said):
    user.write({"job.slurm": f"#!/bin/bash\n{header}\nhostname\n"})
    error = user.refused("ship", "job.slurm", "--cluster", cluster, "--dry-run")
    assert "job.slurm:2" in error
    assert said in error


def test_a_header_that_we_cannot_read_is_left_only_when_asked(planned):
    command = ("--", "sbatch", "--ignore-pbs", "job.slurm")
    assert "time=01:00:00" in asked(planned("#PBS -q x", "--time", "1h", command=command))


def test_a_built_bundle_keeps_its_header(user, planned):
    user.write({"train.py": "#!/usr/bin/env python\n#SBATCH -c 3 --time=1:00:00\nprint(1)\n"})
    assert user.json("build", "train.py", "-o", "b.tar.gz")["format"] == 6
    shown = user.bundle("inspect", "b.tar.gz").stdout
    assert "train.py:2  --cpus-per-task=3" in shown
    assert "--cpus 3  --time 1h" in shown
    assert {"cpus-per-task=3", "time=01:00:00"} < asked(planned("", command=("b.tar.gz",)))


def test_another_tools_option_is_refused_with_ours(user, planned):
    user.write({"main.py": "def run(): pass"})
    assert "--time TIME" in user.refused("run", "main:run", "--timeout-min", "5")
    calls = {
        "bundler.remote(timeout_min=5)": "'time'",
        "bundler.Executor(cluster='local', gpus_per_node=1)": "'gpus'",
        "bundler.ship('b.tar.gz', slurm_partition='gpu')": "'partition'",
    }
    script = "".join(f"try: {call}\nexcept Exception as e: print(e.hint)\n" for call in calls)
    hints = user.script(f"import bundler\n{script}").stdout.splitlines()
    assert [hint.split()[3].rstrip(".") for hint in hints] == list(calls.values())
    flags = ("--cluster", "hpc", "--dry-run", "--option", "mem_gb=4")
    assert "here that is --mem" in user.refused("ship", "main:run", *flags)
    user.write({"pyproject.toml": "[tool.bundle.clusters.local.resources]\nmem_gb = 4"})
    assert "here that is 'mem'" in user.refused("run", "main:run")
