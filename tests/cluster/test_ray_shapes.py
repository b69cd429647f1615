"""Ray beside other Rays, in other shapes and versions, and failing; and torch in its place."""

import json
import subprocess
from pathlib import Path

from tests.support.packages import make_venv
from tests.support.user import read_until

NODES = """
    import os, socket, time, ray

    @ray.remote(num_cpus=1)
    def variable():
        return socket.gethostname(), os.environ.get("GIVEN"), os.environ.get("SET")

    def run(count):
        ray.init(runtime_env={"env_vars": {"GIVEN": "1"}})
        while len(ray.nodes()) < count:
            time.sleep(0.2)
        nodes = sorted([n["Resources"].get("CPU", 0), n["Resources"]["object_store_memory"] / 2**20] for n in ray.nodes())
        return nodes, ray.get(variable.remote())[1:]
"""


def test_workers_join_as_jobs_of_their_own_to_a_head_of_another_size(lab, laptop):
    flags = "--arg count=3 --workers 2 --cpus 2 --head-cpus 0 --head-mem 3G --object-store 200M --setenv SET=2"
    nodes, variables = laptop.write({"main.py": NODES}).json("ship", "main:run", *flags.split())[
        "result"
    ]
    assert (nodes, variables) == ([[0, 200], [2, 200], [2, 200]], ["1", "2"])
    lab.becomes_clean()


def test_a_worker_that_never_comes_is_an_error_and_leaves_the_queue(lab, laptop):
    # The head takes one whole node, and the workers may go nowhere else.
    flags = "--workers 1 --head-cpus 4 --option nodelist=node1 --join-within 3s"
    error = laptop.refused("ship", "with_ray:resources", *flags.split(), expect=3)
    assert "1 of 1 workers did not join within 3 s" in error
    lab.becomes_clean()


def test_a_head_that_dies_is_an_error_and_its_logs_are_kept(lab, laptop):
    shipping = laptop.start(
        "ship", "with_ray:wait_for", "--arg", "gate=/never", "--option", "nodelist=node1"
    )
    read_until(shipping.stderr, "waiting on")
    lab.shell("node1", "kill -KILL $(ps -u alice -o pid=,comm= | awk '/gcs_server/ {print $1}')")
    assert "Ray's head died on node1" in shipping.communicate()[1]
    assert list(Path(laptop.json("status")["folder"]).glob("calls/0/nodes-*/logs-0/gcs_server.out"))
    lab.becomes_clean()


def test_the_dashboard_is_on_loopback_and_needs_the_token_beside_the_users_own_ray(
    lab, laptop, tmp_path, monkeypatch
):
    home = lab.folder / "home/alice"
    venv = make_venv(home / "own-ray", "ray", python=lab.python, links=[lab.wheels])
    here = make_venv(tmp_path / "here", "ray[default]", python=lab.python, links=[lab.wheels])
    monkeypatch.setenv("VIRTUAL_ENV", str(here))
    own = "import ray, sys; ray.init(num_cpus=1, include_dashboard=False, _temp_dir='/tmp/own'); print('up', flush=True); input(); print(ray.get(ray.remote(lambda: 7).remote()))"
    command = lab.command(
        "on",
        "node1",
        "runuser",
        "-u",
        "alice",
        "--",
        "env",
        "-i",
        f"HOME={home}",
        f"TMPDIR={home}",
        "PATH=/usr/bin",
        "RAY_raylet_start_wait_time_s=120",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",  # Or it needs a route out to find its own address.
        venv / "bin/python",
        "-c",
        own,
    )
    users = subprocess.Popen(
        command, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    read_until(users.stdout, "up")
    flags = [
        "--arg",
        "gate=/never",
        "--require",
        "ray[default]",
        "--option",
        "nodelist=node1",
        "--mem",
        "4G",
    ]
    job = laptop.json("ship", "with_ray:wait_for", *flags, "--detach")
    tunnel = laptop.start("dashboard", "--port", 8765)
    assert tunnel.stdout.readline() == "http://127.0.0.1:8765\n", tunnel.communicate()
    token = next((tmp_path / "home/state/tokens").iterdir())
    fetch = "import sys, urllib.request as u; print(u.urlopen(u.Request('http://127.0.0.1:8765/api/jobs/', headers={'Authorization': 'Bearer ' + open(sys.argv[1]).read()})).status)"
    assert laptop.execute([*laptop.prefix, lab.python, "-c", fetch, token]).stdout == "200\n"
    assert (
        "HTTP Error 40"
        in laptop.execute([*laptop.prefix, lab.python, "-c", fetch, "/dev/null"], 1).stderr
    )
    port = Path(job["folder"], "calls/0/door").read_text()
    assert [line.split()[3] for line in lab.shell("node1", f"ss -Hltn sport = :{port}")] == [
        f"127.0.0.1:{port}"
    ]
    laptop.bundle("cancel", job["job"])
    assert tunnel.wait() == 0
    assert users.communicate("\n")[0] == "7\n"
    lab.shell("node1", "rm -rf /tmp/own /tmp/ray")
    lab.becomes_clean()


def test_a_ray_from_before_tokens_needs_its_own_nodes(lab, laptop, tmp_path, monkeypatch):
    venv = make_venv(
        tmp_path / "old", "ray==2.44.1", "click<8.3", python=lab.python, links=[lab.wheels]
    )
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    flags = ("with_ray:spread", "--arg", "count=2", "--nodes", 2, "--gpus", 1)
    assert "--option exclusive" in laptop.refused("ship", *flags)
    done = laptop.bundle("ship", *flags, "--option", "exclusive", "--json")
    assert [witness[0] for witness in json.loads(done.stdout)["result"]] == ["node1", "node2"]
    assert "Ray 2.44.1 has no tokens" in done.stderr
    lab.becomes_clean()


def test_torch_all_reduces_across_two_nodes_and_one_ranks_error_ends_all(
    lab, laptop, tmp_path, monkeypatch
):
    monkeypatch.setenv(
        "VIRTUAL_ENV",
        str(make_venv(tmp_path / "torch", "torch", python="/usr/bin/python3", links=[lab.wheels])),
    )
    laptop.copy("examples/all-reduce")
    assert laptop.json("ship", "reduce:total", "--nodes", 2, "--per", "node")["result"] == [
        ["node1", 0, 3.0],
        ["node2", 1, 3.0],
    ]
    laptop.write(
        {
            "main.py": """
        import os, time
        def run(bad=None):
            if bad is not None:
                time.sleep(600) if os.environ["RANK"] != str(bad) else 1 / 0
            return [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")]
    """
        }
    )
    flags = ("ship", "main:run", "--nodes", 2, "--gpus", 2, "--per", "gpu")
    assert laptop.json(*flags)["result"] == [
        [str(n), str(n % 2), "4", "10.213.0.11"] for n in range(4)
    ]
    assert laptop.json(*flags, "--arg", "bad=3", expect=1)["error"]["traceback"].startswith(
        "On rank 3"
    )
    lab.becomes_clean()


def test_ray_spreads_a_loop_and_an_executors_calls(laptop, laptop_venv):
    done = laptop.script("""
        import os, socket, sys, time, bundler

        def place():
            time.sleep(1)
            return socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")

        def initialise(**options):
            ray = sys.modules["ray"]  # This script's own Python has none to import.
            ray.init(**options)
            cpus = ray.cluster_resources()["CPU"]
            ray.shutdown()
            return cpus

        @bundler.remote(parallel="gpu", nodes=2, gpus=1, python="3.12")
        def where(count):
            return [(n, *place()) for n in range(count)]

        found = where(4)
        print([n for n, *_ in found], sorted({tuple(rest) for _, *rest in found}))
        with bundler.Executor(nodes=2, cpus=2, python="3.12") as pool:
            futures = [pool.submit(place) for _ in range(8)]
            print(sorted({future.result()[0] for future in futures}), len({future.job.id for future in futures}))
            print(pool.submit(initialise).result(), pool.submit(initialise, namespace="n").exception().message)
    """)
    assert done.stdout.splitlines() == [
        "[0, 1, 2, 3] [('node1', '0'), ('node2', '0')]",
        "['node1', 'node2'] 1",
        "4.0 this call runs as a Ray task, so ray.init() cannot set namespace",
    ]


def test_a_loops_shares_have_the_state_that_the_function_has_set(laptop, laptop_venv):
    module = """
        import decimal, functools, os, random, threading, types
        SCALE, LOCK = 1, threading.Lock()
        MODEL = types.SimpleNamespace(lock=LOCK, parts={"lock": LOCK, "k": 1})
        def prepare(): MODEL.parts["k"] = os.environ["MODE"] = "5"
        class Config: shift = 0
        ALL = [FIRST := Config(), Config()]
        @functools.cache
        def options(): return {"n": SCALE + 2}
        def note(item=None, seen=[]): return seen.append(item) if item else len(seen)
        def look(x):
            assert MODEL.parts["k"] == os.environ["MODE"]
            with LOCK:
                return x * SCALE, Config.shift, options()["n"], note(), decimal.getcontext().prec
        def draw(): return random.random()
    """
    script = """
        import decimal, random, bundler, lib
        lib.options()
        lib.SCALE = 2
        def spread(xs):
            lib.Config.shift = decimal.getcontext().prec = 3
            lib.note(1), lib.prepare()
            return [lib.look(x) for x in xs]
        def seeded(xs):
            random.seed(0)
            lib.draw()
            return [lib.draw() for x in xs]
        def by_identity(xs):
            found = {each: abs(each is lib.FIRST) for each in lib.ALL}
            return [found[each] for each in lib.ALL]
        options = dict(parallel=True, cpus=2, python="3.12")
        print(bundler.remote(by_identity, **options)([]))
        print(bundler.remote(spread, **options)([1, 2]))
        try:
            bundler.remote(seeded, **options)([1, 2])
        except bundler.BundleError as error:
            print("gave the same random numbers" in error.message)
    """
    printed = laptop.write({"lib.py": module}).script(script).stdout.splitlines()
    assert printed == ["[1, 0]", "[(2, 3, 3, 1, 3), (4, 3, 3, 1, 3)]", "True"]


def test_packed_calls_on_several_nodes_each_have_a_folder_that_their_tasks_share(lab, laptop):
    script = """
        import os, pathlib, bundler

        def note(text):
            with open("notes.txt", "a") as file:
                file.write(text)

        @bundler.remote(nodes=2, cpus=1, head_cpus=0, python="3.12", require=["ray"])
        def run(text):
            import ray
            ray.get(ray.remote(note).remote(text))
            return pathlib.Path("notes.txt").read_text(), len(ray.nodes())

        calls = run.map("ab", calls_per_job=2)
        print(list(calls), [os.path.relpath(path) for path in sorted(calls.pull())])
    """
    said = laptop.script(script).stdout
    assert said == "[('a', 2), ('b', 2)] ['job-0/notes.txt', 'job-1/notes.txt']\n"
    lab.becomes_clean()
