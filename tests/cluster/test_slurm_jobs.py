import json
import shlex
import sys

import pytest

from tests.support.user import eventually, read_until


def test_a_detached_job_from_other_processes(lab, laptop):
    gate = lab.folder / "home/alice/gate"
    job = laptop.bundle("ship", "work:wait_for", "--arg", f"gate={gate}", "--detach").stdout.strip()
    eventually(lambda: "waiting as" in laptop.bundle("logs").stdout)
    assert laptop.json("jobs")["jobs"][0]["state"] == "running"
    assert laptop.json("status", job[:4])["detail"].startswith("on node")
    gate.touch()
    assert laptop.bundle("logs", "-f").stdout.endswith("released\n")
    assert laptop.bundle("result", job).stdout == "through\n"
    lab.becomes_clean()
    assert (lab.folder / "home/alice/.bundle").stat().st_mode & 0o777 == 0o700


def test_a_waiting_job_says_why_and_can_be_cancelled(laptop):
    job = laptop.json("ship", "work:echo", "--option", "hold", "--detach")["job"]
    eventually(lambda: "JobHeldUser" in laptop.json("status")["detail"])
    assert laptop.json("cancel", job)["state"] == "cancelled"
    assert laptop.json("result", expect=3)["state"] == "cancelled"


def test_a_default_partition_that_is_too_small_is_named_with_one_that_fits(lab, laptop):
    lab.configure(laptop, cpu_partition="''")
    lab.as_root("login", "scontrol", "update", "partitionname=cpu", "maxtime=1:00:00")
    try:
        said = laptop.bundle("ship", "work:echo", "--time", "2h", "--detach").stderr
        laptop.bundle("cancel", laptop.json("status")["job"])
    finally:
        lab.as_root("login", "scontrol", "update", "partitionname=cpu", "maxtime=3-00:00:00")
    assert "the default partition, cpu, can never grant --time 2h" in said
    assert "use --partition gpu" in said


def test_an_exception_and_a_result_reach_python(laptop):
    script = """
        import bundler, work
        try:
            bundler.ship(bundler.build(work.fail, python="3.12"), cluster="curnagl").result()
        except work.Diverged as error:
            print('raise Diverged(f"the loss' in str(error.__cause__))
        job = bundler.ship(bundler.build(work.echo, [bytes(20_000_000)], python="3.12"), cpus=1, time="2m")
        print(len(bundler.Job.attach(job.id).result()))
    """
    laptop.write({"script.py": script})
    done = laptop.execute([*laptop.prefix, sys.executable, "script.py"])
    assert done.stdout.endswith("True\n20000000\n")


def test_modules_setup_and_teardown(lab, laptop):
    lab.configure(laptop, setup="['export SET_UP=yes # first']", teardown="['echo torn down']")
    names = "names=['LAB_gcc', 'LAB_cuda', 'SET_UP', 'CUDA_VISIBLE_DEVICES']"
    assert list(laptop.json("ship", "work:variables", "--arg", names)["result"].values()) == [
        "13.2.0",
        None,
        "yes",
        None,
    ]
    assert list(laptop.json("ship", "--gpus", 1)["result"].values()) == [
        "13.2.0",
        "12.6.2",
        "yes",
        "0",
    ]
    eventually(lambda: "torn down" in laptop.bundle("logs").stdout)


def test_a_name_stays_text_in_the_script(lab, laptop):
    name = 'it\'s "#1" $(id) \\ %j é'
    job = laptop.json("ship", "work:echo", "--name", name)
    assert lab.shell("login", f"squeue -h -t all -j {job['scheduler_id']} -o %j") == [name]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--partition", "gpuu"], "did you mean 'gpu'?"),
        (["--time", "4d"], "for up to 3d"),
        (["--constraint", "nope"], "Slurm rejected the job"),
        (["--gpus", "9"], "ask for less"),
        (["--option", "no-such-option"], "man sbatch"),
        (["--module", "python/3.4"], "python/3.11.7"),
        (["--require", "no-such-package==1"], "no-such-package"),
    ],
)
def test_what_cannot_run_fails_before_it_is_queued(lab, laptop, flags, expected):
    offline = {
        "PIP_NO_INDEX": "",
        "PIP_INDEX_URL": "http://127.0.0.1:1/simple",
        "UV_HTTP_RETRIES": "0",
    }
    assert expected in laptop.refused("ship", "work:echo", *flags, expect=3, env=offline)
    assert laptop.json("jobs") == {"jobs": []}
    assert lab.shell("login", "squeue -h -t pending") == []


def test_the_venv_can_be_left_to_the_job(lab, laptop):
    done = lab.configure(laptop, install="'job'", root="'~/in-job'").bundle(
        "ship", "work:echo", "--arg", "value=1"
    )
    assert done.stdout == "1\n"
    assert done.stderr.index("Slurm job") < done.stderr.index("making the venv")


def test_a_build_for_a_mac_is_made_again_for_the_host(lab, laptop):
    laptop.write({"main.py": "import attr\ndef run(): return 1"})
    file = laptop.bundle("build", "main:run", "--platform", "macos-aarch64").stdout.strip()
    assert "--platform linux-x86_64" in laptop.refused("ship", file)
    assert laptop.bundle("ship", "main:run").stdout == "1\n"


@pytest.fixture
def on_login(lab, login_python):
    def result(before, arguments):
        output = lab.shell(
            "login", f"cd project && {before} {login_python} -m bundler {arguments} --json"
        )
        return json.loads("".join(output))["result"]

    return result


def test_an_alias_of_python_3_12_travels(lab, login_python):
    script = (
        "import bundler\ntype Pair = tuple[int, int]\n"
        "print(bundler.remote(lambda: Pair.__value__, cluster='local')())"
    )
    line = f"cd project && printf %s {shlex.quote(script)} >alias.py && {login_python} alias.py"
    assert lab.shell("login", f"{line} 2>&1; rm alias.py")[-1] == "tuple[int, int]"


def test_on_the_login_node_no_ssh_is_needed_and_no_allocation_is_inherited(on_login):
    inherited = "SLURM_CPUS_PER_TASK=3 SLURM_CPU_BIND=mask_cpu:0xf SBATCH_TIMELIMIT=9999 SLURM_CONF=/etc/slurm/slurm.conf"
    names = "names=['SLURM_CPUS_PER_TASK', 'SLURM_CPU_BIND', 'SLURM_CONF', 'SLURMD_NODENAME']"
    result = on_login(inherited, f'ship work:variables --arg "{names}" --cluster curnagl')
    assert list(result.values()) == [None, None, "/etc/slurm/slurm.conf", "node1"]


def test_inside_an_allocation_run_uses_all_of_it(lab, on_login):
    witnesses = on_login(
        "salloc --nodes=2 --cpus-per-task=2 --gres=gpu:1", "run with_ray:spread --arg count=2"
    )
    assert [witness[:2] for witness in witnesses] == [["node1", "0"], ["node2", "0"]]
    lab.becomes_clean()


def test_two_commands_that_wait_for_an_escalation_both_get_its_result(laptop, wrapping):
    code = """
        import os, bundler
        def run():
            kept = os.urandom(280 << 20)
            return bundler.context().attempt or os.kill(os.getpid(), 9)
    """
    laptop.write({"hungry.py": code})
    with wrapping("sbatch", 'sleep 5; exec /usr/bin/sbatch "$@"'):
        laptop.bundle(
            "ship", "hungry:run", "--mem", "300M", "--retries", 1, "--escalate", "--detach"
        )
        waiters = [laptop.start("result") for _ in range(2)]
        assert [each.communicate()[0] for each in waiters] == ["1\n", "1\n"]


def test_the_step_that_watches_for_preemption_starts_under_options_for_each_gpu(lab, laptop):
    gate = lab.folder / "home/alice/per-gpu"
    flags = ("--gpus", 1, "--retries", 1, "--option", "cpus-per-gpu=1", "--arg", f"gate={gate}")
    shipping = laptop.start("ship", "work:wait_for", *flags)
    read_until(shipping.stderr, "waiting as")
    eventually(lambda: "sh" in lab.shell("login", "squeue -h --steps -o %j"), 30)
    gate.touch()
    assert shipping.communicate()[0] == "through\n"


def test_the_doctor_passes_a_site_that_hides_its_partitions(laptop, wrapping):
    with wrapping("sinfo", "echo 'slurm_load_partitions: Access/permission denied'; exit 1"):
        assert "which lists no nodes" in laptop.bundle("cluster", "doctor", "curnagl").stdout


def test_a_hold_gives_each_job_its_own_gpus(lab, laptop):
    hold = laptop.bundle("hold", "--gpus", 2, "--time", "10m").stdout.strip()
    done = laptop.script(f"""
        import os, time, bundler
        def look(_):
            time.sleep(3)
            return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["SLURM_GPUS_ON_NODE"]
        print(sorted(bundler.remote(look, on={hold!r}, gpus=1).map(range(2))))
    """)
    laptop.bundle("cancel", hold)
    assert done.stdout == "[('0', '1'), ('1', '1')]\n"
