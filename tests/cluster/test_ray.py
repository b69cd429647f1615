import pytest

from tests.support.user import eventually, read_until

ODD_ROOT = "'''~/it's \"50%j\" $HOME é'''"


def test_actors_on_every_node_import_the_bundle_and_get_their_own_gpus(lab, laptop):
    lab.configure(laptop, root=ODD_ROOT)
    job = laptop.json(
        "ship", "with_ray:spread", "--arg", "count=4", "--nodes", 2, "--gpus", 2, "--cpus", 2
    )
    assert job["result"] == [
        [node, gpu, 1, job["job"]] for node in ("node1", "node2") for gpu in "01"
    ]
    lab.becomes_clean()


def test_ray_keeps_to_the_allocation(laptop):
    resources = laptop.json("ship", "with_ray:resources", "--cpus", 2, "--mem", "2G")["result"]
    assert resources["CPU"] == 2
    assert "GPU" not in resources
    assert resources["object_store_memory"] < 2**30
    assert resources["memory"] + resources["object_store_memory"] <= 2**31


INITIALISING = """
    import os, ray

    @ray.remote
    def word():
        return os.environ.get("WORD")

    def cpus():
        return ray.is_initialized(), ray.cluster_resources()["CPU"]

    def initialise(given):
        ray.init(runtime_env={"env_vars": {"WORD": given}})
        return ray.get(word.remote())

    def guarded(given):
        if not ray.is_initialized():
            initialise(given)
        return ray.get(word.remote())

    def twice():
        ray.init()
        ray.init()
"""


def test_ray_is_initialised_for_each_call_which_may_still_initialise_it(laptop):
    done = laptop.write({"calls.py": INITIALISING}).script("""
        import bundler

        def call(name, *given):
            import calls
            return getattr(calls, name)(*given)

        with bundler.Executor(max_workers=1, cpus=2, python="3.12", require=["ray==2.61.0"]) as pool:
            for each in (["cpus"], ["guarded", "a"], ["initialise", "b"]):
                print(pool.submit(call, *each).result())
            print("ray.init twice" in str(pool.submit(call, "twice").exception()))
    """)
    assert done.stdout == "(True, 2.0)\na\nb\nTrue\n"


def test_several_nodes_start_ray_for_code_that_does_not_import_it(laptop):
    found = laptop.json(
        "ship", "work:variables", "--arg", "names=['RAY_ADDRESS', 'RAY_AUTH_MODE']", "--nodes", 2
    )["result"]
    assert found["RAY_ADDRESS"].startswith("10.213.0.11:")
    assert found["RAY_AUTH_MODE"] == "token"
    assert laptop.json("ship", "--nodes", 2, "--no-ray")["result"]["RAY_ADDRESS"] is None


def test_a_tasks_exception_comes_back_as_itself_also_on_a_laptop(laptop):
    error = laptop.json("run", "with_ray:fail", "--cpus", 1, expect=1)["error"]
    assert (error["type"], error["message"]) == ("work.Diverged", "inside a task")
    assert 'raise Diverged("inside a task")' in error["traceback"]


def test_of_three_jobs_on_one_node_one_is_cancelled_and_the_others_finish(lab, laptop):
    gate = lab.folder / "home/alice/three"
    flags = ["--arg", f"gate={gate}", "--option", "nodelist=node1", "--detach"]
    cancelled, *others = [laptop.json("ship", "with_ray:wait_for", *flags)["job"] for _ in range(3)]
    for job in (cancelled, *others):
        eventually(lambda job=job: "waiting on node1" in laptop.bundle("logs", job).stdout, pause=1)
    assert laptop.json("cancel", cancelled)["state"] == "cancelled"
    gate.touch()
    assert [laptop.json("result", job)["result"] for job in others] == [1, 1]
    lab.becomes_clean()


@pytest.mark.parametrize("ending", ["scancel {id}", "scancel --signal=KILL {id}"])
def test_nothing_outlives_a_job_that_slurm_ends(lab, laptop, ending):
    shipping = laptop.start("ship", "with_ray:wait_for", "--arg", "gate=/never", "--nodes", 2)
    read_until(shipping.stderr, "waiting on")
    lab.shell("login", ending.format(id=laptop.json("status")["scheduler_id"]))
    assert shipping.wait() == 3
    assert laptop.json("status")["state"] == "cancelled"
    eventually(lambda: "ray" not in lab.leftovers(), seconds=30)
    if "KILL" in ending:  # Slurm kills the watchdog too, so it is the next job that tidies /tmp.
        laptop.bundle("ship", "work:echo", "--nodes", 2)
    lab.becomes_clean()
