"""Ships jobs on the test cluster, and breaks something during each.

python -m tests.cluster.faults COUNT [SEED]     a long run, as root, on a cluster of its own
"""

import copy
import hashlib
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from bundle_runner.formats.rundir import UNFINISHED
from tests.cluster.conftest import Lab
from tests.support.forking import forget_servers
from tests.support.user import User, eventually

# The job and its client are not to notice these.
UNNOTICED = ("network", "sshd", "slurmctld", "accounting", "caches")
UNNOTICED += ("clean_up", "killed_login", "stopped_login")
KILLING = ("runner", "node", "preemption")
FAULTS = (*UNNOTICED, *KILLING, "client", "quota", "purge")
CALLS = {"one call": 1, "map": 3, "pipeline": 2, "hold": 1, "data": 1, "cache": 1}
# The word that says that each has begun.
PHASES = {
    "upload": "connect",
    "venv": "upload",
    "sbatch": "SBATCH",
    "queue": "submit",
    "start": "line 0",
    "call": "line 9",
    "end": "line 19",
}
HARMS = ("results lost", "corrupted", "calls doubled", "hangs", "stray processes", "wrong states")
# Of the file that each call replaces twenty times, the earliest first.
VERSIONS = [hashlib.sha256(bytes([line]) * 20_000).digest() for line in range(20)]
PATIENCE = 240

# It is slow on both sides, so that a fault can fall before the job is queued or after.
SLOW_SBATCH = """mkdir -p ~/slow; cat >~/slow/sbatch <<'END'
#!/bin/bash
touch ~/SBATCH; sleep 0.2; /usr/bin/sbatch "$@"; status=$?; sleep 0.3; exit $status
END
chmod +x ~/slow/sbatch; echo 'PATH=~/slow:$PATH' >~/.bash_profile"""


def plan(count, seed):
    """Every fault at every phase, in a seeded order, and then again."""
    pairs, chance = list(itertools.product(FAULTS, PHASES)), random.Random(seed)
    rounds = (pair for _ in itertools.count() for pair in chance.sample(pairs, len(pairs)))
    return [
        (fault, phase, "data" if fault == "purge" else chance.choice(list(CALLS)), chance.random())
        for fault, phase in itertools.islice(rounds, count)
    ]


def run_trials(lab, user, trials):
    harms = Counter(dict.fromkeys(HARMS, 0))
    lab.shell("login", SLOW_SBATCH)
    try:
        for number, (fault, phase, kind, chance) in enumerate(trials):
            trial = Trial(lab, user, f"tally-{os.getpid()}-{number}", kind)
            found = trial.run(fault, phase, chance)
            harms.update(found)
            print(number, kind, fault, "at", phase, trial.story, *found, flush=True)
            if found:
                print(trial.said, lab.leftovers(), flush=True)
    finally:
        lab.shell("login", "rm -r ~/slow ~/.bash_profile")
    return dict(harms)


class Trial:
    def __init__(self, lab, user, name, kind):
        self.lab, self.user, self.kind, self.said, self.story = lab, user, kind, "", "unharmed"
        home = lab.folder / "home/alice"
        self.tally, self.mark = home / name, home / "SBATCH"
        self.tallies = [home / f"{name}-{n}" for n in range(CALLS[kind])]
        self.runs = home / ".bundle/runs"
        self.earlier_runs = set(os.listdir(self.runs))
        self.lasting, self.wrong_states, self.corrupted = ExitStack(), [], []
        self.hold = self.twin = None

    def run(self, fault, phase, chance):
        if self.kind == "hold":
            self.hold = self.user.bundle("hold", "--time", "20m").stdout.strip()
        self.mark.unlink(missing_ok=True)
        before = self._jobs()
        retries = int(fault == "preemption" or (fault == "node" and chance > 0.5))
        client = self._start(retries)
        listener = threading.Thread(target=self._listen, args=[client])
        listener.start()
        eventually(lambda: self._has_reached(phase) or client.poll() is not None, PATIENCE, 0.005)
        time.sleep(chance * (0.6 if phase == "sbatch" else 0.1))
        try:
            with self.lasting:
                if self.kind == "cache" and fault in UNNOTICED:
                    self.twin = self._start(retries)
                getattr(self, f"_break_{fault}")(client)
                meanwhile = self._states(before)
                self._pull(meanwhile, has_ended=False)
                client.wait(PATIENCE)
                listener.join()
                jobs = [job for job in self._jobs() if job not in before]
                results = self._results(client, fault, jobs, meanwhile)
                self.wrong_states += set(self._states(before).values()) - {"succeeded"}
                self._pull(jobs, has_ended=True)
                if self.twin and self.tallies[0].name not in self._answer_of_twin(retries):
                    results = []
        except subprocess.TimeoutExpired:
            client.kill()
            return ["hangs"]
        finally:
            if self.hold:
                self.user.bundle("cancel", self.hold, expect=None)
        is_cut_short = fault == "client" or (fault == "quota" and "quota is full" in self.said)
        # A pipeline's second job is refused if the full disk has failed its first by then.
        is_cut_short |= fault == "quota" and bool(re.search("never start: .*No space", self.said))
        is_cut_short |= fault in KILLING and self._has_lost_its_hold()
        calls = len(jobs) * (CALLS["map"] if self.kind == "map" else 1)
        due = self.tallies[:calls] if is_cut_short else self.tallies
        checks = {
            "results lost": results != [tally.name for tally in due],
            "corrupted": self.corrupted or "wrong data" in results,
            "calls doubled": any(self._is_doubled(each, fault, due) for each in self.tallies),
            "stray processes": not self._settles(),
            "wrong states": self.wrong_states,
        }
        if fault in UNNOTICED:  # The log is whole, and nothing is repeated.
            lines = Counter(line for line in self.said.splitlines() if line.startswith("line "))
            checks["results lost"] |= lines != {f"line {n}": len(due) for n in range(20)}
        self.story += f" {self.wrong_states}" * bool(self.wrong_states)
        self.story += f" {self.corrupted}" * bool(self.corrupted)
        return [harm for harm, is_so in checks.items() if is_so]

    def _start(self, retries):
        if CALLS[self.kind] == 1:
            flags = ["--arg", f"tally={self.tallies[0]}", "--retries", retries, "--json"]
            flags += {"hold": ["--on", self.hold], "cache": ["--cache"]}.get(self.kind, [])
            if self.kind == "data":
                self.user.write(dict.fromkeys(["set/a", "set/b"], self.tallies[0].name))
                flags += ["--data", "set", "--arg", "reads=set"]
            return self.user.start("ship", "surviving:counted", *flags)
        python = copy.copy(self.user)
        python.command = [sys.executable]
        return python.start("several.py", self.kind, self.tally, retries)

    def _answer_of_twin(self, retries):
        """A first login during an outage is refused at once, so a user would run it again."""
        answer, said = self.twin.communicate(None, PATIENCE)
        if "error: cannot reach" in said:
            self.story += "; its twin could not log in at first"
            answer, said = self._start(retries).communicate(None, PATIENCE)
        self.story += f"; its twin said: {said}" * (self.tallies[0].name not in answer)
        return answer

    def _pull(self, jobs, has_ended):
        """While a job runs, any whole version will do. Afterwards each call's last must be here."""
        folder = self.user.folder.with_name(self.tally.name)
        for job in jobs:
            flags = ("--to", folder / job, "--only", "last.bin")
            done = self.user.bundle("pull", job, *flags, expect=None)
            files = (file for file in (folder / job).rglob("*") if file.is_file())
            hashes = [hashlib.sha256(file.read_bytes()).digest() for file in files]
            last = VERSIONS[-1:] * (CALLS["map"] if self.kind == "map" else 1)
            if hashes != last if has_ended else not set(hashes) <= set(VERSIONS):
                self.corrupted.append(f"{job}: {done.stderr}")

    def _has_lost_its_hold(self):
        return bool(self.hold and re.search(f"hold,? {self.hold},? has (just )?ended", self.said))

    def _is_doubled(self, tally, fault, due):
        starts, ends = (
            file.read_text().split() if file.exists() else []
            for file in (tally, Path(f"{tally}.ended"))
        )
        # A call that lost data as it ran has failed after its end, and we have asked for a retry.
        was_retried = fault == "purge" and self.story.endswith("while this job ran")
        may_start = (tally in due) + (fault in (*KILLING, "quota") or was_retried)
        may_end = (tally in due) + (fault in KILLING or was_retried)
        return len(starts) != len(set(starts)) or len(starts) > may_start or len(ends) > may_end

    def _listen(self, client):
        for line in client.stderr:
            self.said += line

    def _has_reached(self, phase):
        if self.hold and phase == "sbatch":  # A job in a hold has no submission of its own.
            phase = "venv"
        if CALLS[self.kind] > 1 and phase in ("upload", "venv"):  # Python reports no steps.
            return set(os.listdir(self.runs)) - self.earlier_runs
        return self.mark.exists() if phase == "sbatch" else PHASES[phase] in self.said

    def _jobs(self):
        """The earliest first."""
        files = Path(os.environ["BUNDLE_HOME"]).glob("state/jobs/*.json")
        found = [json.loads(file.read_text()) for file in files]
        return [job["id"] for job in sorted(found, key=lambda job: job["submitted"])]

    def _states(self, before):
        listed = self.user.json("jobs")["jobs"]
        return {job["job"]: job["state"] for job in listed if job["job"] not in before}

    def _results(self, client, fault, jobs, meanwhile):
        """As a user would get them: only what was killed may need `retry`."""
        if client.returncode == 0:
            self.wrong_states += set(meanwhile.values()) - {"succeeded", *UNFINISHED}
            return _as_list(json.loads(client.stdout.read())["result"])
        self.story = "attached again" if jobs else "never sent"
        answers = [self.user.json("result", job, expect=None) for job in jobs]
        if fault != "client" and all(each["state"] == "succeeded" for each in answers):
            is_refused = fault == "quota" and "quota is full" in self.said
            is_refused |= not jobs and fault in KILLING and self._has_lost_its_hold()
            self.wrong_states += ["the client saw a failure"] * (not is_refused)
        results = []
        for job, answer in zip(jobs, answers, strict=True):
            if meanwhile.get(job, "unknown") not in (answer["state"], *UNFINISHED):
                self.wrong_states.append(f"{meanwhile[job]}, and then {answer['state']}")
            if answer["state"] != "succeeded":
                self.story = f"retried after: {answer['error']['message']}"
                self.wrong_states += [answer["error"]] * (not self._is_true(answer, fault))
                answer = self.user.json("retry", job, expect=None)
            results += _as_list(answer.get("result"))
        return results

    def _is_true(self, failure, fault):
        """Held against the files themselves, behind every cache, and against what was broken."""
        folder, said = Path(failure["folder"]), json.dumps(failure)
        states = [json.loads(f.read_text())["state"] for f in folder.glob("calls/*/outcome.json")]
        if states == ["succeeded"] * (2 if self.kind == "map" else 1):
            return False
        if self.hold and fault in KILLING:  # It has taken the hold, which is never requeued.
            return True
        if fault == "purge":
            return "a purge" in said or "No such file or directory: 'set/a'" in said
        if failure["state"] == "cancelled":
            return "it waited for job" in said
        if fault == "quota":
            return "quota is full" in said + self.said or "No space left" in said + self.said
        return fault in ("runner", "node") or (fault == "client" and "never queued" in said)

    def _settles(self):
        def is_clean():
            # The kept login's sshd is meant to stay. Any other process of the user's is a stray.
            on_login = self._root("login", "ps -u alice -o args= | grep -v '^sshd: alice'")
            return not (self.lab.leftovers() or on_login or self._root("login", "squeue -h"))

        with suppress(AssertionError):
            return eventually(is_clean, 90, 0.3)
        return False

    def _root(self, host, script):
        done = subprocess.run(
            self.lab.command("on", host, "sh", "-c", script),
            cwd="/",
            capture_output=True,
            text=True,
        )
        return done.stdout

    def _kill(self, host, selection):
        """A host sees only its own processes, all of which the lab has started."""
        self._root(host, f"kill -KILL $(ps -o pid= {selection})")

    def _break_network(self, client):
        self._root("laptop", "ip link set eth0 down")
        self._root("login", "kill -KILL $(ps -C sshd -o pid=,args= | awk '/alice/ {print $1}')")
        time.sleep(1.5)
        self._root("laptop", "ip link set eth0 up")

    def _break_sshd(self, client):
        self._kill("login", "-C sshd")
        time.sleep(1)
        self._root("login", f"/usr/sbin/sshd -f {self.lab.folder}/etc/sshd_config")

    def _break_slurmctld(self, client):
        # As systemd restarts it. Killed outright, it forgets the jobs of its last few seconds.
        self._root(
            "login",
            f"p=$(cat {self.lab.folder}/pid/slurmctld); kill $p; while [ -d /proc/$p ]; do sleep 0.1; done",
        )
        time.sleep(1)
        self._root("login", "slurmctld >/dev/null 2>&1")

    def _break_client(self, client):
        self._kill("laptop", "-C bundle,python")  # The kept login too.
        forget_servers()

    def _break_killed_login(self, client):
        self._signal_logins("KILL")

    def _break_stopped_login(self, client):
        self._signal_logins("STOP")
        self.lasting.callback(self._signal_logins, "CONT")

    def _signal_logins(self, name):
        self._root(
            "laptop", f"kill -{name} $(ps -eo pid=,args= | awk '/ssh[.]server/ {{print $1}}')"
        )

    def _break_clean_up(self, client):
        self.user.bundle("gc", "--older-than", "0")

    def _break_purge(self, client):
        for file in (self.lab.folder / "home/alice/.bundle").glob("data/*/files/a"):
            file.unlink(missing_ok=True)

    def _break_runner(self, client):
        for node in ("node1", "node2"):
            self._root(
                node, "kill -KILL $(ps -u alice -o pid=,args= | awk '/runner.pyz run/ {print $1}')"
            )

    def _break_node(self, client):
        self.lab.power_cycle("node1")

    def _break_preemption(self, client):
        self.lab.shell("login", "srun -p urgent -N2 -c4 true", user="zoe")

    def _break_quota(self, client):
        with self.lab.quota_left(0):
            time.sleep(3)

    def _break_accounting(self, client):
        self.lasting.enter_context(self.lab.stalled_accounting())

    def _break_caches(self, client):
        self.lasting.enter_context(self.lab.stale_caches())


def _as_list(result):
    return result if isinstance(result, list) else [result]


def main(count, seed=0):
    lab = Lab(f"-faults{seed}")
    # Slurm soon forgets a job, so that accounting has to be asked.
    subprocess.run(lab.command("up"), check=True, env=os.environ | {"LAB_JOB_AGE": "2"})
    try:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(BUNDLE_HOME=f"{folder}/home", XDG_CONFIG_HOME=f"{folder}/config")
            user = User(Path(folder, "project"), lab.command("on", "laptop"))
            harms = run_trials(lab, lab.configure(user.copy("jobs")), plan(count, seed))
    finally:
        subprocess.run(lab.command("down"), check=True)
    print(f"{count} faults:", harms)
    return any(harms.values())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
