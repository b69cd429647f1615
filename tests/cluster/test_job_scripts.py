"""Job scripts on the test cluster, beside what `sbatch` itself makes of them."""

import re

import pytest

from tests.support.packages import make_venv
from tests.support.user import eventually, follow_guide

HEADER = """#!/bin/bash
#SBATCH -N 2 -n 3 -c 2 --mem-per-cpu=300 -t 7 -p gpu --gpus-per-node=1 --qos=many
#SBATCH --output=logs/%x.out
"""
VARIABLES = (
    "JOB_NAME NTASKS NTASKS_PER_NODE CPUS_PER_TASK MEM_PER_CPU MEM_PER_NODE GPUS_PER_NODE NNODES"
)
REPORT = f"""
echo {" ".join(f"{name}=$SLURM_{name}" for name in VARIABLES.split())} $(basename $SLURM_SUBMIT_DIR/logs)
scontrol show job $SLURM_JOB_ID | grep -oE '(TimeLimit|Partition|QOS|ReqTRES|NumTasks)=[^ ]*'
srun sh -c 'echo $SLURM_PROCID $(hostname)' | sort
"""


def test_the_job_is_what_sbatch_would_have_made(lab, laptop):
    (lab.folder / "home/alice/same.slurm").write_text(HEADER + REPORT)
    theirs = lab.shell("login", "mkdir -p logs; sbatch -QW same.slurm; cat logs/same.slurm.out")
    laptop.write({"same.slurm": HEADER + REPORT}).bundle("ship", "same.slurm", "--pull")
    assert (laptop.folder / "logs/same.slurm.out").read_text().splitlines() == theirs
    assert "2 node2" in theirs


def test_an_array_runs_todays_code_in_the_jobs_venv(lab, laptop):
    lab.shell("login", "mkdir -p old/proj; echo 'print(\"old\")' > old/proj/fit.py")
    script = """
        #!/bin/bash -l
        #SBATCH --array=11-22 --qos=few --time=1
        module purge
        module load gcc/9 python/3.12.1 absent
        cd ~/old/proj
        mkdir -p results
        srun python fit.py > results/$SLURM_ARRAY_TASK_ID
    """
    code = "import os, numpy\nprint(os.environ['SLURM_ARRAY_TASK_ID'], os.environ['LAB_gcc'])"
    laptop.write({"jobs/fit.sbatch": script, "fit.py": code})
    error = laptop.refused("ship", "jobs/fit.sbatch")
    assert "jobs/fit.sbatch:4 loads the module gcc/9, which login cannot load" in error
    flags = re.findall(r"--module (gcc/13.2.0|absent=(?=\n))", error)
    modules = [word for name in flags for word in ("--module", name)]
    laptop.bundle("ship", *modules, "--pull", "--", "sbatch", "-a", "11-14", "jobs/fit.sbatch")
    results = {file.name: file.read_text() for file in (laptop.folder / "results").iterdir()}
    assert results == {str(n): f"{n} 13.2.0\n" for n in range(11, 15)}


def test_what_the_site_does_not_know_is_refused_with_its_line(laptop):
    laptop.write({"job.sh": "#SBATCH -p gpuu\n#SBATCH -A theirs\n#SBATCH -x big1\nhostname"})
    flags = []
    for line, flag in enumerate(("--partition=", "--account=", "--option=exclude="), 1):
        error = laptop.refused("ship", "job.sh", *flags, expect=3)
        assert re.findall(r"job.sh:(\d) has", error) == [str(line)]
        flags.append(flag)
    assert "node" in laptop.bundle("ship", "job.sh", *flags).stdout


def test_a_script_in_a_hold_gets_its_own_tasks(laptop):
    hold = laptop.json("hold", "--cpus", 2, "--detach")["job"]
    laptop.write({"job.sh": "#SBATCH -n 2 -p theirs\nsrun printenv SLURM_PROCID | sort | xargs"})
    done = laptop.bundle("ship", "job.sh", "--on", hold)
    assert done.stdout == "0 1\n"
    assert "leaves these of the header: --partition=theirs" in done.stderr
    laptop.write({"job.sh": "#SBATCH -c 4\nhostname"})
    assert "job.sh:1 has --cpus-per-task=4" in laptop.refused("ship", "job.sh", "--on", hold)


def test_jobs_that_the_code_leaves_in_the_queue_fail_it(lab, laptop):
    code = """
        import os, subprocess
        if os.getpid():
            subprocess.run(["sbatch", "--hold", "--wrap", "true"], check=True)
    """
    done = laptop.write({"fan.py": code}).bundle("ship", "fan.py", expect=3)
    assert "queued Slurm jobs of its own" in done.stderr
    eventually(lambda: not lab.shell("login", "squeue -h"))


def test_a_program_that_submits_with_submitit_is_refused(lab, laptop, tmp_path, monkeypatch):
    venv = make_venv(tmp_path / "venv", "submitit", python=lab.python, links=[lab.wheels])
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    laptop.write({"fan.py": "import submitit\nsubmitit.AutoExecutor(folder='logs').submit(print)"})
    assert "queues jobs of its own with submitit" in laptop.refused("ship", "fan.py")


def test_a_script_gets_its_signal_and_requeues_itself(laptop):
    script = """
        #!/bin/bash
        #SBATCH --time=1 --signal=B:USR1@57 --open-mode=append -o run.log
        trap 'echo warned; touch saved; scontrol requeue $SLURM_JOB_ID; sleep 30' USR1
        if [ -e saved ]; then echo resumed; exit; fi
        srun sleep 50 &
        wait
    """
    laptop.write({"long.sh": script}).bundle("ship", "long.sh", "--pull")
    assert re.findall("warned|resumed", (laptop.folder / "run.log").read_text()) == [
        "warned",
        "resumed",
    ]


@pytest.mark.parametrize(("status", "flags"), [(0, ()), (1, ()), (1, ("--array", "3"))])
def test_a_script_that_exits_before_slurms_signal_is_still_requeued(laptop, status, flags):
    script = f"""
        #SBATCH --time=5
        if [ -e saved ]; then echo resumed > result; exit; fi
        touch saved
        scontrol requeue $SLURM_JOB_ID
        exit {status}
    """
    laptop.write({"again.sh": script}).bundle("ship", "again.sh", "--pull", *flags)
    assert (laptop.folder / "result").read_text() == "resumed\n"


def test_mpi_a_container_and_the_nodes_disk(lab, trainer):
    script = f"""
        #!/bin/bash
        #SBATCH --nodes=2 --ntasks=2
        set -e
        module load apptainer
        srun python size.py
        mpirun -np 2 python size.py
        apptainer exec {lab.wheels.parent}/image python3 version.py
        cp -r "$SLURM_SUBMIT_DIR" /tmp/$SLURM_JOB_ID
        trap 'rm -r /tmp/$SLURM_JOB_ID' EXIT
        cd /tmp/$SLURM_JOB_ID
        python version.py > out.txt
        cp out.txt "$SLURM_SUBMIT_DIR"
    """
    files = {
        "size.py": "from mpi4py import MPI\nif not MPI.COMM_WORLD.rank: print(MPI.COMM_WORLD.size)",
        "version.py": "import sys\nprint(sys.version_info.minor)",
    }
    done = trainer.write({"steps.sh": script, **files}).bundle("ship", "steps.sh", "--pull")
    assert done.stdout.split() == ["2", "2", "12"]
    assert (trainer.folder / "out.txt").read_text() == "11\n"


def test_the_guide(laptop):
    said = follow_guide(laptop.copy("examples/sbatch"), "sbatch-script")
    assert "means the job's own copy of the project" in said
    assert len(list((laptop.folder / "results").iterdir())) == 4
