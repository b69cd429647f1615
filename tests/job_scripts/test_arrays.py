"""An array is a map of a command."""

from tests.support.user import eventually

TASK = """
    #!/bin/bash
    #SBATCH --array=3-9:3
    #SBATCH --output=logs/%A_%02a.out
    mkdir -p results
    echo $SLURM_ARRAY_TASK_{ID,MIN,MAX,STEP,COUNT} $SLURM_ARRAY_JOB_ID | tee results/$SLURM_ARRAY_TASK_ID
    cat configs/${SLURM_ARRAY_TASK_ID:-3}.txt > last.txt
    [ $SLURM_ARRAY_TASK_ID != 6 ] || [ -e tried ] || { touch tried; exit 1; }
"""


def test_each_task_has_its_index_and_is_retried_alone(user):
    user.write({"job.slurm": TASK, **{f"configs/{n}.txt": f"of {n}" for n in (3, 6, 9)}})
    done = user.bundle("run", "job.slurm", expect=1)
    job = user.json("status")["job"]
    assert f"job {job}.6 failed" in done.stderr
    assert user.json("status", f"{job}.9")["state"] == "succeeded"
    assert "its calls are 3-9:3" in user.refused("status", f"{job}.0")
    user.bundle("retry", job)
    pulled = user.bundle("pull")
    assert "several tasks wrote last.txt" in pulled.stderr
    array_id = (user.folder / "results/3").read_text().split()[-1]
    for index in (3, 6, 9):
        line = f"{index} 3 9 3 3 {array_id}\n"
        assert (user.folder / f"results/{index}").read_text() == line
        assert (user.folder / f"logs/{array_id}_0{index}.out").read_text() == line * (
            1 + (index == 6)
        )
        assert (user.folder / f"task-{index}/last.txt").read_text() == f"of {index}"
    assert not (user.folder / "last.txt").exists()


def test_any_command_takes_an_array_which_packs_to_the_limit(user):
    user.write(
        {
            "pyproject.toml": "[tool.bundle.clusters.local]\nmax_jobs = 2",
            "t.py": "import os\nn = os.environ['SLURM_ARRAY_TASK_ID']\n"
            "assert not os.path.exists('out')\nos.mkdir('out')\nopen(f'out/{n}', 'w').write(n)",
            "ids.sh": "echo done > /dev/null$SLURM_JOB_ID",
        }
    )
    done = user.bundle("run", "t.py", "--array", "1,2,5-7", "--pull")
    assert "each makes 3 calls in turn" in done.stderr
    assert sorted(file.read_text() for file in (user.folder / "out").iterdir()) == list("12567")
    assert "several tasks would share" in user.refused("run", "ids.sh", "--array", "1-5")


def test_an_early_pull_leaves_no_file_that_passes_for_the_whole(user, tmp_path):
    wait = f"[ $SLURM_ARRAY_TASK_ID = 0 ] || until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    user.write({"job.sh": f"{wait}\necho $SLURM_ARRAY_TASK_ID > sum.txt"})
    job = user.json("run", "job.sh", "--array", "0-1", "--detach")["job"]
    eventually(lambda: user.json("status", f"{job}.0")["state"] == "succeeded")
    assert user.json("pull")["fetched"] == ["sum.txt"]
    (tmp_path / "go").touch()
    user.bundle("result", job)
    assert user.json("pull")["fetched"] == ["task-0/sum.txt", "task-1/sum.txt"]
    assert not (user.folder / "sum.txt").exists()


def test_what_cannot_be_an_array_is_refused(user):
    user.write({"main.py": "def run(): pass"})
    assert "use .map" in user.refused("run", "main:run", "--array", "1-2")
    assert "--cache does not apply" in user.refused("run", "main.py", "--array", "1-2", "--cache")
