"""Shipping, on the test cluster. It needs root."""

from __future__ import annotations

import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.bench import REPEATS, row, seconds_of
from tests.cluster.conftest import Lab
from tests.support.packages import make_venv
from tests.support.user import User

PROGRAMS = Path(__file__).with_name("programs")
DELAYED_PORT = 2250
DELAY = 0.025  # Each way.
RANDOM_STARTS = 12
FUNCTIONS = {
    "main.py": "def run(data=None): return 1",
    "heavy.py": "import numpy, ray\ndef run(): return 1",
    "spread.py": "import ray\ndef run():\n    ray.init()\n    return len(ray.nodes())",
}


def report(folder: Path) -> None:
    with cluster(folder) as site:
        row("Work", "bundle", "Beside", "Ratio", "Round trips", "Scheduler calls")
        row(*["---"] * 6)
        site.compare_venvs()
        on_login = site.compare_on_login()
        site.compare_over_ssh("", on_login)
        site.compare_ray()
        with site.delayed():
            site.compare_over_ssh(", 50 ms away", on_login)


def report_growth(folder: Path) -> None:
    with cluster(folder) as site:
        row("Work", "Time", "Ten times the size", "Peak memory", "Ten times the size")
        row(*["---"] * 5)
        for work, way, size in (
            ("Upload 400 MB", "upload", 400),
            ("10,000 calls by `.map`", "map", 10_000),
            ("10,000 calls on an Executor", "executor-map", 10_000),
        ):
            small, large = (site.measure(way, count) for count in (size, size * 10))
            row(
                work,
                *(f"{each['seconds']:.1f} s" for each in (small, large)),
                *(f"{each['mb']:.0f} MB" for each in (small, large)),
            )


@contextmanager
def cluster(folder: Path) -> Iterator[Site]:
    lab = Lab("-bench")
    # The model of NFS would slow our run directories, and not the peers' folders.
    site = {"LAB_ARRAY_SIZE": "1001", "LAB_SITE": "plain"}
    subprocess.run(lab.command("up"), check=True, env=os.environ | site)
    try:
        yield Site(lab, folder)
    finally:
        subprocess.run(lab.command("down"), check=True)
        subprocess.run(["rm", "-rf", lab.folder], check=True)


def _median(action: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for number in range(repeats):
        # Slurm looks at its queue once a second, and a steady rhythm would always meet it alike.
        time.sleep(0.2 + number / repeats)
        times.append(seconds_of(action))
    return statistics.median(times)


def _means(*actions: Callable[[], object], repeats: int = RANDOM_STARTS) -> list[float]:
    """The actions take turns, and each starts at a random moment of Slurm's second."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(repeats):
        for action, taken in zip(actions, times, strict=True):
            time.sleep(1 + random.random())
            taken.append(seconds_of(action))
    return list(map(statistics.mean, times))


def compare(
    work: str, ours: float, peer: str, theirs: float, counts: dict[str, float] | None = None
) -> None:
    tally = [counts[key] for key in ("trips", "scheduler")] if counts else []
    row(work, f"{ours:.3g} s", f"{peer}: {theirs:.3g} s", f"{ours / theirs:.3g}", *tally)


class Site:
    def __init__(self, lab: Lab, folder: Path) -> None:
        self.lab, self.port = lab, 22
        venv = make_venv(folder / "venv", "ray", "numpy", python=lab.python, links=[lab.wheels])
        os.environ.update(
            BUNDLE_HOME=f"{folder}/home", XDG_CONFIG_HOME=f"{folder}/config", VIRTUAL_ENV=str(venv)
        )
        os.environ.update(
            PIP_FIND_LINKS=str(lab.wheels), PIP_NO_INDEX="1", PYTHONDONTWRITEBYTECODE=""
        )
        self.user = User(folder / "project", lab.command("on", "laptop"), may_fork=False)
        self.user.write(FUNCTIONS)
        self.configure()
        (lab.folder / "home/alice/.bashrc").write_text("")  # Its greeting would break scp.

    def configure(self, **settings: str) -> None:
        """With no modules to load, as the peers have none."""
        plain = {"modules": "[]", "python": f"'{self.lab.python}'", "port": str(self.port)}
        self.lab.configure(self.user, **plain | settings)

    @property
    def ssh_options(self) -> list[str]:
        config = f"{self.lab.folder}/etc/ssh_config"
        return ["-F", config, f"-oPort={self.port}", "-oHostKeyAlias=login"]

    def ssh(self, program: str, *arguments: str) -> None:
        self.user.execute([*self.user.prefix, program, *self.ssh_options, *arguments])

    def measure(self, *arguments: object) -> dict[str, float]:
        command = [
            *self.user.prefix,
            sys.executable,
            PROGRAMS / "counting.py",
            *map(str, arguments),
        ]
        return json.loads(self.user.execute(command).stdout.splitlines()[-1])

    def compare_venvs(self) -> None:
        numbers = iter(range(100))
        wheels = f"--no-index --find-links {self.lab.wheels}"

        def ours() -> None:
            self.configure(root=f"'~/cold{next(numbers)}'")
            self.user.bundle("ship", "heavy:run", "--no-ray")

        def theirs() -> None:
            venv = f"cold{next(numbers)}"
            self.ssh(
                "ssh",
                "login",
                f"{self.lab.python} -m venv {venv} && {venv}/bin/pip install -q {wheels} ray numpy && srun {venv}/bin/python -c 'import numpy, ray'",
            )

        compare(
            "Cold venv with Ray and NumPy, to the end of the first call",
            _median(ours, 3),
            "`venv`, `pip install`, `srun`",
            _median(theirs, 3),
        )
        self.configure()

    def compare_on_login(self) -> dict[str, float]:
        python = self.lab.install_client()
        program = shlex.quote((PROGRAMS / "on_login.py").read_text())
        [line] = self.lab.shell(
            "login",
            f"cd project && printf %s {program} >on_login.py && {python} on_login.py | tail -n 1",
        )
        times = json.loads(line)
        compare(
            "Warm submit to result, on the login node", times["ours"], "submitit", times["submitit"]
        )
        return times

    def compare_over_ssh(self, where: str, peer: dict[str, float]) -> None:
        self.user.bundle("ship", "main:run")
        job = f"{self.lab.python} -c pass && touch done"
        watch = f"sbatch --wrap '{job}' && until rm done 2>/dev/null; do sleep 0.02; done"
        ours, theirs = _means(
            lambda: self.user.bundle("ship", "main:run"), lambda: self.ssh("ssh", "login", watch)
        )
        compare(
            f"Warm `bundle ship`, to the result{where}",
            ours,
            "`ssh`, `sbatch` of a Python that does nothing, and a watch for a file",
            theirs,
            self.measure("ship", "main:run"),
        )

        uploads = [self.measure("upload", 400) for _ in range(1 if where else 5)]
        upload = sorted(uploads, key=lambda each: each["seconds"])[len(uploads) // 2]
        (self.user.folder / "large").write_bytes(os.urandom(400_000_000))
        theirs = _median(lambda: self.ssh("scp", "-O", "large", "login:large"), 3)
        work = f"Upload 400 MB{where} (a second ship sends {upload['again']:.0f} kB)"
        compare(work, upload["seconds"], "`scp`", theirs, upload)

        maps = [self.measure("map", 1000) for _ in range(RANDOM_STARTS)]
        compare(
            f"1,000 short calls by `.map`, 250 to a job{where}",
            statistics.mean(each["seconds"] for each in maps),
            "submitit's `map_array`, ten times its 100",
            peer["array"] * 10,
            maps[-1],
        )
        call = self.measure("executor", 50)
        compare(
            f"One call on a warm Executor worker{where}",
            call["seconds"],
            "a round trip" if where else "submitit",
            2 * DELAY if where else peer["submitit"],
            call,
        )

    def compare_ray(self) -> None:
        flags = ("ship", "spread:run", "--nodes", 2, "--cpus", 2, "--mem", "4G")
        self.user.bundle(*flags)
        self.lab.shell(
            "login", f"printf %s {shlex.quote((PROGRAMS / 'ray.sbatch').read_text())} >ray.sbatch"
        )
        ours = _median(lambda: self.user.bundle(*flags), 3)
        # Not `sbatch --wait`, which looks only after 2, 10 and 42 seconds.
        script = "sbatch ray.sbatch tool/bin && until rm ready 2>/dev/null; do sleep 0.05; done"
        theirs = _median(lambda: self.ssh("ssh", "login", script), 3)
        compare(
            "Two-node Ray, from submitting to the end of a call",
            ours,
            "a hand-written `srun` script",
            theirs,
        )

    @contextmanager
    def delayed(self) -> Iterator[None]:
        source = (PROGRAMS / "delay.py").read_text()
        command = self.lab.command(
            "on", "login", "/usr/bin/python3", "-c", source, DELAYED_PORT, DELAY
        )
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
            relay.stdout.readline()
            with open(self.lab.folder / "etc/ssh_config", "a") as config:
                config.write("  HostKeyAlias login\n")
            self.port = DELAYED_PORT
            self.configure()
            yield
