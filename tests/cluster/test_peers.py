"""Programs that were written for other launchers, with only their import changed."""

import shlex
import signal
import subprocess
import sys

import pytest

from tests.support import CHECKOUT
from tests.support.user import read_until

IMPORTS = {
    "import slurminade": "import bundler.compat.slurminade as slurminade",
    "from pyslurmutils.concurrent.futures import": "from bundler.compat.pyslurmutils import",
}


@pytest.fixture
def both(lab, login_python, request):
    """What a program prints through the peer, and through us."""

    def run(name, before="", arguments=""):
        text, outputs = (CHECKOUT / "fixtures/peers" / name).read_text(), []
        ours = next(text.replace(old, new) for old, new in IMPORTS.items() if old in text)
        for side, program in (("peer", text), ("ours", ours)):
            folder = shlex.quote(f"{request.node.name}-{side}")
            write = f"mkdir {folder} && cd {folder} && printf %s {shlex.quote(program)} >main.py"
            links = f"printf '[tool.bundle.clusters.%s]\\nfind_links = [\"{lab.wheels}\"]\\n' local slurm-rest >pyproject.toml"
            lines = lab.shell(
                "login",
                f"{write} && {links} && {before} timeout 120 {login_python} main.py {arguments}",
            )
            outputs.append([line for line in lines if line.startswith("RESULT")])
        return outputs

    yield run
    for node in ("node1", "node2"):
        lab.shell(node, "rm -rf /tmp/pyslurmutils_*")  # The peer's.


def test_slurminade(both):
    peer, ours = both("with_slurminade.py")
    assert ours == peer
    assert ours[-1].startswith(
        "RESULT prepare 2 once node ['guarded node', 'work 0! cpu once node'"
    )
    assert ours[-1].endswith("finish 0 node work 9 gpu once node")


@pytest.mark.parametrize("way", ["files", "connection"])
def test_pyslurmutils(both, way):
    service = "SLURM_URL=http://login:6820 SLURM_API_VERSION=v0.0.42"
    peer, ours = both(
        "with_pyslurmutils.py", f"{service} TOKEN=$(scontrol token | cut -d= -f2)", way
    )
    # What the two log differs, since the peer also logs of itself.
    assert [line for line in ours if "RESULT log " not in line] == [
        line for line in peer if "RESULT log " not in line
    ]
    assert "RESULT log from afar" in ours
    assert ours[0] == "RESULT ['1', '2']"


def test_a_pyslurmutils_job_that_dies_or_is_cancelled(lab, laptop):
    [token] = lab.shell("login", "scontrol token | cut -d= -f2")
    laptop.write(
        {"pyproject.toml": f"[tool.bundle.clusters.slurm-rest]\nfind_links = ['{lab.wheels}']"}
    )
    done = laptop.script(
        """
        import os, time
        from bundler.compat.pyslurmutils import RemoteExit, SlurmRestExecutor
        with SlurmRestExecutor() as executor:
            dying, sleeping = executor.submit(os.abort), executor.submit(time.sleep, 600)
            print(isinstance(dying.exception(), RemoteExit))
            while not sleeping.running():
                time.sleep(0.1)
            sleeping.cancel_job()
        print(sleeping.aborted())
    """,
        env={"SLURM_URL": "http://login:6820", "SLURM_USER": "alice", "SLURM_TOKEN": token},
    )
    assert done.stdout == "True\nTrue\n"
    # Another machine reaches the same folder over SSH, where it cannot follow slurmrestd's jobs.
    elsewhere = {"BUNDLE_HOME": str(laptop.folder.parent / "elsewhere")}
    listed = laptop.json("jobs", "--cluster", "curnagl", "--all", env=elsewhere)["jobs"]
    assert {job["job"] for job in listed}.isdisjoint(
        job["job"] for job in laptop.json("jobs")["jobs"]
    )


SLURMRAY = """
    import os, pickle, sys, time
    from bundler.compat.slurmray import RayLauncher

    def main(wait=0):
        import ray

        @ray.remote
        def look():
            return open("given.txt").read(), os.environ["WORD"], os.environ["LAB_gcc"]

        print("it runs")
        time.sleep(wait)
        return None if wait else [ray.cluster_resources()["GPU"], *ray.get(look.remote())]

    settings = dict(project_name="demo", files=["given.txt"], memory=4, max_running_time=5, use_gpu=True, runtime_env={"pip": ["ray==2.61.0"], "env_vars": {"WORD": "hi"}}, cluster="Curnagl")
    if sys.argv[1] == "wait":
        print(RayLauncher(**settings)(main, args={"wait": int(sys.argv[2])}))
    else:
        launcher = RayLauncher(**settings, asynchronous=True)
        handles = [pickle.loads(pickle.dumps(launcher(main, {"wait": wait}))) for wait in (600, 1)]
        print(handles[0].result, handles[0].job_id.isdigit())
        while handles[1].result == "Compute still in progress":
            time.sleep(0.5)
        print(handles[1].result, "it runs" in list(handles[1].logs))
"""


def test_slurmray(lab, laptop):
    laptop.write(
        {
            "main.py": SLURMRAY,
            "given.txt": "given",
            "pyproject.toml": "[tool.bundle]\npython = '3.12'",
        }
    )
    command = [*laptop.prefix, sys.executable, "main.py"]
    bystander = laptop.json("ship", "work:wait_for", "--arg", "gate=/never", "--detach")["job"]
    assert (
        laptop.execute([*command, "detach"]).stdout == "Compute still in progress True\nNone True\n"
    )
    assert [job["state"] for job in laptop.json("jobs")["jobs"][:3]] == [
        "succeeded",
        "running",
        "running",
    ]
    assert laptop.execute([*command, "wait", "0"]).stdout == "[1.0, 'given', 'hi', '13.2.0']\n"
    assert "it runs" in (laptop.folder / "logs/RayLauncher.log").read_text()
    waiting = subprocess.Popen(
        [*command, "wait", "600"], cwd=laptop.folder, stderr=subprocess.PIPE, text=True
    )
    read_until(waiting.stderr, "it runs")
    [child] = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(waiting.pid)]).split()
    subprocess.run(["kill", f"-{signal.SIGTERM}", child], check=True)
    waiting.communicate()
    assert [job["state"] for job in laptop.json("jobs")["jobs"][:5]] == [
        "cancelled",
        "succeeded",
        "succeeded",
        "cancelled",
        "running",
    ]
    laptop.bundle("cancel", bystander)
    lab.becomes_clean()


def test_slurmray_9_needs_no_name_and_spreads_a_pool_over_ray(laptop):
    done = laptop.write({"pyproject.toml": "[tool.bundle]\npython = '3.12'"}).script("""
        import multiprocessing
        from bundler.compat.slurmray import Cluster

        def scaled(scale):
            with multiprocessing.Pool(8) as pool:  # More than there are CPUs.
                return type(pool).__module__, pool.map(lambda n: n * scale, range(3))

        print(Cluster(memory=4, num_cpus=2)(scaled, args={"scale": 7}))
    """)
    assert done.stdout == "('ray.util.multiprocessing.pool', [0, 7, 14])\n"
    assert "is submitted" in (laptop.folder / ".slogs/Cluster.log").read_text()


def test_clustrix(lab, laptop):
    lab.configure(laptop, cpu_partition="''")
    done = laptop.script("""
        import os, socket
        from bundler.compat.clustrix import cluster, configure

        def make(scale):
            @cluster(cores=1, memory="1GB", time="00:05:00", parallel=True)
            def scaled(values):
                return [(abs(value) * scale, os.environ.get("SLURM_JOB_ID")) for value in values]
            return scaled

        @cluster
        def where():
            return socket.gethostname()[:4], os.environ.get("SLURM_CPUS_PER_TASK"), os.environ.get("WORD")

        @cluster(async_submit=True, queue="gpu", gres="gpu:1")
        def later():
            return os.environ["SLURM_JOB_PARTITION"], os.environ["CUDA_VISIBLE_DEVICES"], where()[0]

        print(where())
        configure(cluster_type="slurm", cluster_host="curnagl", username="alice", max_parallel_jobs=2, environment_variables={"WORD": "hi"})
        values, jobs = zip(*make(10)([1, 2, 3]))
        handle = later()
        print(where(), values, len(set(jobs)), handle.get_result(), handle.get_status())
        configure(cluster_type="ssh")
        print(where())
    """)
    assert done.stdout.splitlines() == [
        "('lapt', None, None)",
        "('node', '4', 'hi') (10, 20, 30) 2 ('gpu', '0', 'node') completed",
        "('logi', None, 'hi')",
    ]
