"""Scripts on the test cluster, whose nodes cannot see the laptop's files."""


def test_a_script_runs_and_its_output_is_pulled(laptop):
    done = laptop.copy("examples/script").bundle(
        "ship", "train.py", "--", "--config", "configs/line.json"
    )
    assert "loss 0.0215 after 100 epochs" in done.stdout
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
    assert "CPUs: 2.0" in laptop.bundle("ship", "count.py", "--cpus", 2).stdout
