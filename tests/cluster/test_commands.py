"""Scripts on the test cluster, whose nodes cannot see the laptop's files."""

from tests.support.user import eventually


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


def test_a_checkpoint_that_is_replaced_during_a_pull_is_whole_or_absent(laptop):
    script = """
        import itertools, os, time
        for epoch in itertools.count():
            with open("next", "wb") as file:
                file.write(bytes([epoch % 256]) * 20_000_000)
            os.replace("next", "last.pt")
            print("saved", flush=True)
            time.sleep(0.05)
    """
    job = laptop.write({"train.py": script}).json("ship", "train.py", "--detach")["job"]
    local = laptop.folder / "last.pt"

    def is_whole():
        content = local.read_bytes()
        return content == content[:1] * 20_000_000

    try:
        eventually(lambda: "saved" in laptop.bundle("logs", job).stdout)
        pulled = laptop.json("pull", "--only", "last.pt", expect=None)
    finally:
        laptop.bundle("cancel", job)
    assert is_whole() if local.exists() else pulled["changing"] == ["last.pt"]
    laptop.bundle("pull", "--only", "last.pt")
    assert is_whole()
