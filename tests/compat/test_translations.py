"""Every parameter of a peer works, warns or is refused. Their programs run in tests/cluster."""

import datetime
import json
import sys
import threading
from concurrent.futures import BrokenExecutor
from pathlib import Path

import pytest

from bundle_runner.errors import BundleError, JobError
from bundler.api.executor.futures import as_broken
from bundler.backends.registry import backend_named
from bundler.compat._slurm_options import translate
from bundler.compat.clustrix._settings import options_for
from bundler.compat.pyslurmutils import RemoteExit, SlurmRestExecutor, _future_type
from bundler.compat.slurmray import Cluster, RayLauncher
from bundler.config.units import parse_time
from bundler.launch.options import read_request


@pytest.fixture(autouse=True)
def in_the_project(user, monkeypatch):
    monkeypatch.chdir(user.folder)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (90, 5400),
        ("1:30", 90),
        ("1:00:30", 3630),
        ("1-2", 93600),
        ("1-2:03", 93780),
        (datetime.timedelta(hours=2), 7200),
        ({"set": True, "number": 2}, 120),
    ],
)
def test_times_are_read_as_slurm_reads_them(value, seconds):
    assert parse_time(translate({"time": value})[0]["time"]) == seconds


@pytest.mark.parametrize("given", [{"mem": 0}, {"nodes": "1-4"}, {"time": {"infinite": True}}])
def test_what_has_no_number_is_refused(given):
    with pytest.raises(BundleError, match="cannot be used"):
        translate(given)


def test_requeueing_and_a_list_of_variables():
    ours, _ = translate({"requeue": True, "environment": ["A=b=c"]})
    assert (ours["retries"], ours["env"]) == (5, {"A": "b=c"})


def test_other_options_reach_slurm():
    ours, output = translate(
        {"mem": 500, "gres": "gpu:a100:2", "mail_type": ["END", "FAIL"], "-o": "a.out", "nodes": 2}
    )
    assert ours == {
        "mem": "500M",
        "nodes": 2,
        "ray": False,
        "options": {"gres": "gpu:a100:2", "mail-type": "END,FAIL"},
    }
    assert output == "a.out"


def test_slurmray_names_no_user_and_keeps_the_users_modules(monkeypatch):
    request = read_request(RayLauncher("p", modules=["gcc/9"], node_nbr=2)._options(), "")
    resources = request.resources
    assert (request.site.address.user, resources.modules, resources.mem, resources.time) == (
        None,
        ("gcc/9", "python/3.12.1"),
        "64G",
        "60m",
    )
    assert (resources.options, resources.ray) == ({"exclusive": ""}, True)
    monkeypatch.setenv("CURNAGL_USERNAME", "me")
    custom = read_request(RayLauncher("p", cluster="hpc.example")._options(), "")
    assert (custom.site.address.host, custom.site.address.user, custom.site.cluster.scheduler) == (
        "hpc.example",
        "me",
        "slurm",
    )
    with pytest.warns(UserWarning, match="node_nbr does not apply"):
        assert "nodes" not in RayLauncher("p", cluster="DESI", node_nbr=2)._options()


@pytest.mark.parametrize(
    ("given", "scheduler", "settings"),
    [
        (
            {
                "provider": "aws",
                "instance_type": "g5.xlarge",
                "region": "eu-west-1",
                "terminate_on_completion": False,
                "instance_startup_timeout": 600,
                "aws_secret_access_key": "hush",
            },
            "skypilot",
            {
                "provider": "aws",
                "instance_type": "g5.xlarge",
                "region": "eu-west-1",
                "keep": True,
                "startup_timeout": "600s",
            },
        ),
        (
            {"provider": "huggingface", "instance_type": "t4-small", "hf_token": "hush"},
            "huggingface",
            {"flavor": "t4-small"},
        ),
        (
            {
                "platform": "kubernetes",
                "auto_provision": True,
                "provider": "gcp",
                "region": "r",
                "cluster_name": "c",
                "node_count": 1,
                "node_type": "t",
                "kubernetes_version": "1.30",
                "from_scratch": True,
            },
            "kubernetes",
            {
                "create": {
                    "provider": "gcp",
                    "region": "r",
                    "name": "c",
                    "node_count": 1,
                    "node_type": "t",
                    "version": "1.30",
                    "keep": False,
                }
            },
        ),
    ],
)
def test_clustrix_on_clouds(given, scheduler, settings):
    request = read_request(options_for(given, None), "")
    assert (request.site.cluster.scheduler, json.loads(request.site.cluster.backend)) == (
        scheduler,
        settings,
    )
    assert ("hush" in request.site.project.variables.values()) == ("hush" in given.values())
    backend_named(scheduler, request.site.address).check()


def test_clustrix_on_grid_engine(user):
    profile = "[tool.bundle.clusters.site]\nhost = 'h'\nbackend = { single_node_pe = 'threads' }"
    user.write({"pyproject.toml": profile})
    options = options_for({"cluster_type": "sge", "cluster_host": "site", "queue": "long.q"}, None)
    request = read_request(options, "")
    assert (request.site.cluster.scheduler, options["cpus"], options["partition"]) == (
        "sge",
        4,
        "long.q",
    )
    assert json.loads(request.site.cluster.backend) == {"single_node_pe": "threads"}


@pytest.mark.parametrize(
    ("attempt", "kind", "words"),
    [
        (lambda: RayLauncher("p", retention_days=31), ValueError, "between 1 and 30"),
        (lambda: RayLauncher("p", runtime_env={"working_dir": "."}), BundleError, "files="),
        (
            lambda: RayLauncher("p", runtime_env={"pip": "needs.txt"})._options(),
            BundleError,
            "file needs.txt",
        ),
        (lambda: translate({"array": "1-5"}), BundleError, ".map"),
        (lambda: translate({"ntasks": 4}), BundleError, "per="),
        (
            lambda: options_for({"cluster_host": "h", "cluster_type": "pbs"}, None),
            BundleError,
            "no back end",
        ),
        (
            lambda: options_for({"provider": "lambda", "lambda_api_key": "k"}, None),
            BundleError,
            "lambda_keys",
        ),
        (lambda: options_for({"node_count": 2}, None), BundleError, "kubernetes"),
        (lambda: SlurmRestExecutor(renewal_url="x"), BundleError, "token_file"),
        (lambda: SlurmRestExecutor(lazy_scheduling=False), ValueError, "max_workers"),
        (lambda: SlurmRestExecutor(request_options={"proxies": {}}), BundleError, "proxies"),
    ],
)
def test_what_cannot_work_is_refused_with_the_alternative(attempt, kind, words):
    with pytest.raises(kind, match=words):
        attempt()


def test_slurminade_without_slurm(user):
    user.write(
        {
            "steps.py": "import bundler.compat.slurminade as s\n@s.slurmify(partition='x')\ndef step(n):\n    open('ran', 'a').write(f'{n} ')"
        }
    )
    done = user.script(
        """
        import bundler.compat.slurminade as s
        from steps import step
        step.wait_for(step.distribute(1)).distribute(2)
        s.set_dispatcher(s.SubprocessDispatcher())
        step.distribute(3)
        s.set_dispatcher(spy := s.TestDispatcher())
        s.set_dispatch_limit(4)
        with s.Batch(max_size=2):
            [step.distribute(n) for n in range(3)]
            s.srun(["echo", "a b"]), s.sbatch("true")
        print(open("ran").read(), [[call.args for call in calls] for calls in spy.calls], spy.sruns, spy.sbatches)
        try:
            step.distribute(0)
        except RuntimeError as error:
            print("limit of 4" in str(error))
    """,
        env={"PATH": str(hidden_slurm(user))},
    )
    assert done.stdout == "1 2 3  [[(0,), (1,)], [(2,)]] [\"echo 'a b'\"] ['true']\nTrue\n"
    assert "Using direct calls" in done.stderr


def test_slurminade_gives_a_commands_own_exit_code(user):
    done = user.script("""
        import bundler.compat.slurminade as s
        s.set_dispatcher(s.SubprocessDispatcher())
        print([s.srun(line).get_exit_code() for line in ("exit 7", "true")])
    """)
    assert done.stdout == "[7, 0]\n"


def test_slurmray_with_no_gpus_asks_for_none():
    assert RayLauncher("p", use_gpu=True)._options()["gpus"] == 1
    assert RayLauncher("p", use_gpu=True, num_gpus=0)._options()["gpus"] is None


def asked_by(launcher):
    request = read_request(launcher._options(), "")
    asked = request.asked
    return asked.name, asked.gpus, asked.mem, asked.cpus, asked.time, "exclusive" in asked.options


def test_slurmray_9_has_its_own_defaults_and_order(user, monkeypatch):
    for folder in (".git", "inner"):
        (user.folder / folder).mkdir()
    monkeypatch.chdir(user.folder / "inner")
    assert asked_by(Cluster()) == ("project", None, "20G", 4, "60m", True)
    assert asked_by(Cluster("p", None, None, 1, 2, 8, 3, 5)) == ("p", 2, "8G", 3, "5m", False)
    with pytest.warns(UserWarning, match="force_sync does nothing"):
        Cluster(force_sync=True)


@pytest.mark.parametrize(
    ("args", "given"), [(("p",), {"use_gpu": True}), (("p", [], [], 1, False, 8, 5), {})]
)
def test_a_cluster_that_is_given_version_6s_parameters_names_ray_launcher(args, given):
    with pytest.raises(TypeError, match="RayLauncher"):
        Cluster(*args, **given)


def test_slurmray_9_asks_one_machine_only_for_what_was_given():
    assert asked_by(Cluster("p", cluster="local")) == ("p", None, None, None, None, False)
    given = Cluster("p", cluster="desi", memory=8, num_cpus=2)
    assert asked_by(given) == ("p", None, "8G", 2, None, False)


def test_slurmray_9_reads_its_host_from_a_variable(monkeypatch):
    monkeypatch.setenv("CURNAGL_SSH", "hpc.example")
    assert Cluster()._options()["cluster"].host == "hpc.example"
    assert Cluster(server_ssh="given.example")._options()["cluster"].host == "given.example"


@pytest.mark.parametrize(("flag", "level"), [("-O", 1), ("-OO", 2)])
def test_slurminade_passes_optimisation_to_functions_and_not_to_their_children(user, flag, level):
    program = """
        import os, sys
        import bundler.compat.slurminade as slurminade

        @slurminade.slurmify()
        def show():
            print("seen", __debug__, sys.flags.optimize, os.environ.get("PYTHONOPTIMIZE"))

        if __name__ == "__main__":
            slurminade.set_dispatcher(slurminade.SubprocessDispatcher())
            show.distribute()
    """
    done = user.write({"main.py": program}).execute([sys.executable, flag, "main.py"])
    assert f"seen False {level} None" in done.stdout + done.stderr


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_remote_exit_says_whether_the_executor_is_broken(is_broken):
    error, future = JobError("it died"), _future_type()(lambda: None, threading.Event())
    future.set_exception(as_broken(error) if is_broken else error)
    assert isinstance(future.exception(), RemoteExit)
    assert isinstance(future.exception(), BrokenExecutor) == is_broken


def hidden_slurm(user):
    """A folder with every program but Slurm's."""

    folder = user.folder.parent / "bin"
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "sbatch":
            (folder / program.name).symlink_to(program)
    return folder


def test_slurminade_flushes_a_dropped_batch_and_a_module_may_make_its_dispatcher(user):
    steps = """
        import bundler.compat.slurminade as slurminade
        slurminade.set_dispatcher(slurminade.SubprocessDispatcher())
        @slurminade.slurmify
        def step(number):
            print("step", number)
    """
    done = user.write({"steps.py": steps}).script("""
        from steps import slurminade, step
        slurminade.JobBundling(5).add(step, 1)
        kept = slurminade.JobBundling(5)
        kept.add(step, 2)
    """)
    assert "step 1" in done.stdout + done.stderr
    assert "still held 1 of its calls" in done.stderr


def test_clustrix_keeps_what_is_added_to_a_default(user):
    done = user.script("""
        from bundler.compat.clustrix import get_config
        get_config().module_loads.append("gcc")
        print(get_config().module_loads)
    """)
    assert done.stdout == "['gcc']\n"
