"""Scripts and launchers on the test cluster, whose nodes cannot see the laptop's files."""

from tests.support.packages import make_venv

ALL_REDUCE = """
    import sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(float(open(sys.argv[1]).read()))
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} has {total.item()}\\n", end="")
"""


def test_a_script_runs_and_its_output_is_pulled(laptop):
    done = laptop.copy("examples/script").bundle(
        "ship", "train.py", "--", "--config", "configs/line.json"
    )
    assert "loss 0.0215 after 100 epochs" in done.stderr
    assert laptop.json("pull")["fetched"] == ["runs/model.json"]


def test_what_the_login_node_lacks_is_not_queued(lab, laptop):
    laptop.write({"old.py": "from collections import Iterable"})
    assert "old.py:1 `from collections import Iterable` fails" in laptop.refused("ship", "old.py")
    assert "neither in the bundle nor on login" in laptop.refused("ship", "--", "gmx", "mdrun")
    assert laptop.json("jobs")["jobs"] == []


def test_a_scripts_own_ray_init_joins_the_jobs_ray(laptop):
    laptop.write(
        {
            "count.py": "import ray\nray.init(num_cpus=64)\nprint('CPUs:', ray.cluster_resources()['CPU'])"
        }
    )
    assert "CPUs: 2.0" in laptop.bundle("ship", "count.py", "--cpus", 2).stderr


def test_torchrun(lab, laptop, tmp_path, monkeypatch):
    venv = make_venv(tmp_path / "torch", "torch", python="/usr/bin/python3", links=[lab.wheels])
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    laptop.write({"reduce.py": ALL_REDUCE, "start.dat": "1.5", ".gitignore": "*.dat"})
    command = ["torchrun", "--nproc-per-node", 2, "reduce.py", "start.dat"]
    said = laptop.bundle("ship", "--cpus", 2, "--", *command).stderr
    assert ("rank 0 has 3.0" in said, "rank 1 has 3.0" in said) == (True, True)
