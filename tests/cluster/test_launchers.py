"""Each launcher with its real library, on CPUs."""

import re
import sysconfig

import pytest

from tests.support import CHECKOUT
from tests.support.user import eventually, read_until

TWO_NODES = ("--nodes", 2, "--per", "node")


@pytest.mark.parametrize(
    ("flags", "result"),
    [
        ("--gpus 2", [0, 2, 8]),
        ("--gpus 2 --per gpu", [[0, 2, 8], [1, 2, 8]]),
        ("--gpus a100:2 --per gpu --nodes 2 --arg nodes=2", [[n, 4, 4] for n in range(4)]),
    ],
    ids=["its own ranks", "one node", "two nodes"],
)
def test_lightning(trainer, flags, result):
    flags += " --arg devices=2 --gpu-build same"  # The nodes' GPUs are only declared.
    assert trainer.json("ship", "fit:train", *flags.split())["result"] == result


def test_lightnings_own_requeue_does_not_double_the_job(lab, trainer):
    flags = "--arg samples=200 --arg seconds=1 --signal USR1 --retries 3 --partition gpu"
    flags += " --option nodelist=node1"
    shipping = trainer.start("ship", "fit:train", *flags.split())
    read_until(shipping.stderr, "training from step 0")
    lab.shell("login", "srun -p urgent -w node1 -c 4 true")
    _, log = shipping.communicate()
    assert shipping.returncode == 0, log
    assert re.findall(r"attempt (\d) starts", log) == ["2"]
    assert "Requeued SLURM job" in log
    assert "Restored all states from the checkpoint" in log
    eventually(lambda: not lab.shell("login", "squeue -h"))


@pytest.mark.parametrize(
    ("flags", "each"), [((), 2), (TWO_NODES, 1)], ids=["one node", "two nodes"]
)
def test_torchrun(trainer, flags, each):
    trainer.write({"start.dat": "1.5", ".gitignore": "*.dat"})
    command = ["torchrun", "--nproc-per-node", each, "reduce.py", "start.dat"]
    said = trainer.bundle("ship", "--cpus", 2, *flags, "--", *command).stdout
    assert sorted(re.findall(r"rank \d has .*", said)) == ["rank 0 has 3.0", "rank 1 has 3.0"]


def test_accelerate_on_two_nodes(trainer):
    command = ["accelerate", "launch", "--cpu", "--num_processes", 2, "accelerated.py"]
    said = trainer.bundle("ship", *TWO_NODES, "--", *command).stdout
    assert sorted(re.findall(r"process \d has .*", said)) == [
        "process 0 has 2.0",
        "process 1 has 2.0",
    ]


def test_mpi_for_a_function_on_two_nodes(trainer):
    # The two nodes have one kernel, so MPI would try shared memory between them.
    flags = "--nodes 2 --tasks 2 --per task --setenv UCX_TLS=tcp,self"
    job = trainer.json("ship", "ranks:total", *flags.split())
    assert job["result"] == [[f"node{n}", 6, True] for n in (1, 1, 2, 2)]


@pytest.mark.parametrize(
    ("fault", "status", "expected"), [("raise", 1, "ZeroDivisionError"), ("crash", 3, "in total")]
)
def test_one_mpi_ranks_failure_ends_all(lab, trainer, fault, status, expected):
    flags = ("--arg", f"fault={fault}", "--tasks", 2, "--per", "task")
    said = trainer.bundle("ship", "ranks:total", *flags, expect=status).stderr
    assert expected in said.partition("On rank 1:")[2]
    eventually(lambda: "python" not in lab.leftovers())


@pytest.mark.parametrize(
    "words",
    ["--per task ranks.py", "--nodes 1 -- mpiexec -n 2 python ranks.py"],
    ids=["ours", "its own"],
)
def test_mpi_for_a_command(trainer, words):
    said = trainer.bundle("ship", "--tasks", 2, *words.split()).stdout
    assert sorted(re.findall(r"rank \d of \d", said)) == ["rank 0 of 2", "rank 1 of 2"]


def test_with_no_mpiexec_srun_starts_the_tasks(laptop):
    names = 'names=["RANK", "SLURM_LOCALID", "OMP_NUM_THREADS"]'
    flags = "--nodes 2 --tasks 2 --cpus 4 --per task"
    ranks = laptop.json("ship", "work:variables", "--arg", names, *flags.split())["result"]
    assert [list(rank.values()) for rank in ranks] == [[str(n), str(n % 2), "2"] for n in range(4)]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_file_that_is_open_behind_the_jobs_own_srun_is_not_pulled(lab, laptop, nodes):
    writer = f"""
        import os, time
        if os.environ["SLURM_NODEID"] == "{nodes - 1}":
            open("done.pt", "wb").write(bytes(4))
            with open("last.pt", "wb", 0) as file:
                file.write(bytes(4))
                print("paused", flush=True)
                time.sleep(100)
    """
    laptop.write({"writer.py": writer, "job.sh": f"#!/bin/sh\nsrun -N {nodes} python writer.py"})
    job = laptop.json("ship", "job.sh", "--nodes", nodes, "--detach")["job"]
    eventually(lambda: "paused" in laptop.bundle("logs", job).stdout)
    pulled = laptop.json("pull", job, expect=3)
    assert (pulled["fetched"], pulled["changing"]) == (["done.pt"], ["last.pt"])
    laptop.bundle("cancel", job)
    eventually(lambda: laptop.bundle("pull", job, expect=None).returncode == 0)
    lab.becomes_clean()


@pytest.mark.parametrize(
    ("flags", "name"),
    [("--time 10m --signal USR1@599", "SIGUSR1"), ("--time 12s", "SIGTERM")],
    ids=["behind mpiexec", "behind srun"],
)
def test_mpi_ranks_can_save_their_work(trainer, flags, name):
    script = (CHECKOUT / "fixtures/jobs/saving.py").read_text()
    trainer.write({"saving.py": script if name == "SIGTERM" else f"import mpi4py\n{script}"})
    words = f"saving.py --scope minimal --tasks 2 --per task --retries 2 {flags} -- {name}"
    assert trainer.bundle("ship", *words.split()).stdout.count(f"resumed after {name}") == 2


def test_torchs_seed_of_any_size_is_seen_and_a_gpu_never_repeats_its_numbers(user, torch_venv):
    script = """
        import torch
        from bundle_runner.values import process_state
        from bundler.serialize.seeded_generators import current_states, send_states

        print("torch" in current_states())
        torch.manual_seed(2**40)
        at_home = torch.rand(700)
        torch.manual_seed(2**40)
        generators = send_states()

        process_state.starting_from({}, generators.sent, None)
        process_state.enter_call()
        torch.cuda.is_initialized = lambda: True  # As in a job that has used a GPU.
        process_state.states_after_call()
        print(torch.initial_seed() != 2**40, torch.equal(at_home, torch.rand(700)))
    """
    path = {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/runner"}
    done = user.write({"s.py": script}).execute([torch_venv / "bin/python", "s.py"], env=path)
    assert done.stdout == "False\nTrue True\n"


def test_a_share_is_independent_only_if_it_seeds_torch_before_it_draws(user, torch_venv):
    script = """
        import torch
        from torch import manual_seed
        from bundle_runner.wrappers.loops import run_share

        own = torch.Generator()
        for body in (
            lambda x: [manual_seed(x), torch.rand(1)],
            lambda x: [torch.rand(1), manual_seed(x)],
            lambda x: [torch.cuda.manual_seed_all(x), torch.rand(1)],
            lambda x: [torch.rand(1, generator=own), own.manual_seed(x)],
        ):
            [use] = run_share(body, [1], {"all": torch.default_generator, "own": own}).generators
            print(use.is_seeded_first)
            torch.manual_seed(0)
    """
    path = {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/runner"}
    done = user.write({"s.py": script}).execute([torch_venv / "bin/python", "s.py"], env=path)
    assert done.stdout.split() == ["True", "False", "False", "False"]


def test_shared_tensors_the_default_type_and_a_trained_model_are_as_at_home(user, torch_venv):
    script = """
        import torch
        from bundle_runner.wrappers.shared_state import Snapshot

        model = torch.nn.Linear(64, 64)
        for step in (lambda: model(torch.ones(64)), lambda: model.weight.data.mul_(0.5)):
            snapshot = Snapshot(step, [])
            step()
            print(snapshot.first_change())

        odd = [torch.eye(2).to_sparse(), torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)]
        assert not Snapshot(None, odd).first_change()

        import bundler

        WHOLE = torch.zeros(4)
        def fill(part):
            part += 1
            return WHOLE.tolist()
        print(bundler.remote(fill, cluster="local", venv=VENV)(WHOLE[2:]))

        ARRAY, BITS = WHOLE.numpy(), WHOLE.view(torch.int32)
        def both(array):
            WHOLE.add_(1)
            array += 1
            return ARRAY.tolist(), BITS.view(torch.float32).tolist()
        print(bundler.remote(both, cluster="local", venv=VENV)(ARRAY[1:]) == both(ARRAY[1:]))

        torch.set_default_dtype(torch.float64)
        def draw(): return torch.rand(2).tolist()
        torch.manual_seed(1)
        at_home = draw()
        torch.manual_seed(1)
        print(bundler.remote(draw, cluster="local", venv=VENV)() == at_home)
    """.replace("VENV", repr(str(torch_venv)))
    path = {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/runner:{sysconfig.get_path('purelib')}"}
    done = user.write({"s.py": script}).execute([torch_venv / "bin/python", "s.py"], env=path)
    assert done.stdout.splitlines() == ["None", "`model`", "[0.0, 0.0, 1.0, 1.0]", "True", "True"]
