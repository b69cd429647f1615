#!/usr/bin/python3 -IS
"""A stand-in for LSF 10.1 on the test cluster. Each command is a link to this file.

It prints what IBM's command reference describes, and runs jobs on node1 and node2 through `res`,
which each of them runs. A job is a file in LSF_STAND_IN. A minute of -W lasts MINUTE seconds.
"""

import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

STATE = Path(os.environ["LSF_STAND_IN"])
HOSTS, QUEUES, MINUTE, ARRAY_SIZE = ("node1", "node2"), ("normal", "gpu"), 4, 3
SWITCHES = {"-r", "-rn", "-x", "-ti", "-hl", "-a", "-json", "-l", "-no-shell"}
VALUED = {"-J", "-Jd", "-q", "-P", "-n", "-R", "-M", "-gpu", "-W", "-Q", "-o", "-w", "-z"}
REASONS = {
    "OWNER": "job killed by owner",
    "RUNLIMIT": "job killed after reaching LSF run time limit",
    "MEMLIMIT": "job killed after reaching LSF memory usage limit",
    "ORPHAN_SYSTEM": "orphaned job terminated automatically by LSF",
}


def parse(words):
    options = {}
    while words and words[0].startswith("-"):
        flag = words.pop(0)
        if flag not in SWITCHES | VALUED:
            fail(f"{flag}: illegal option")
        value = words.pop(0) if flag in VALUED else ""
        options[flag] = f"{options.get(flag, '')} {value}".strip()
    return options, words


def fail(message):
    print(message, file=sys.stderr)
    sys.exit(255)


def save(job, **changes):
    job.update(changes)
    partial = STATE / f"partial-{job['id']}-{job['index']}"
    partial.write_text(json.dumps(job))
    partial.replace(STATE / f"{job['id']}.{job['index']}.job")


def jobs(number="*"):
    return [json.loads(file.read_text()) for file in sorted(STATE.glob(f"{number}.*.job"))]


def has_ended(job):
    return job["stat"] in ("DONE", "EXIT")


def start_on(host, argv, streams=()):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(STATE / host))
    socket.send_fds(connection, [b"."], streams)
    connection.sendall(json.dumps([argv, dict(os.environ), os.getcwd()]).encode() + b"\n")
    return connection


def res(_):
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(STATE / socket.gethostname()))
    server.listen(50)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
        with server.accept()[0] as connection:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                streams = socket.recv_fds(connection, 1, 2)[1] or [subprocess.DEVNULL] * 2
                argv, env, cwd = json.loads(connection.makefile().readline())
                ends = {"stdin": subprocess.DEVNULL, "stdout": streams[0], "stderr": streams[1]}
                status = subprocess.call(argv, env=env, cwd=cwd, start_new_session=True, **ends)
                with suppress(OSError):
                    connection.sendall(bytes([status % 256]))
                os._exit(0)


def bsub(words):
    options, [command] = parse(words)
    queue = options.get("-q", QUEUES[0])
    if queue not in QUEUES:
        fail(f"{queue}: No such queue. Job not submitted.")
    array = re.fullmatch(r"[^\[]+\[1-(\d+)\](?:%(\d+))?", options["-J"])
    if array and int(array[1]) > ARRAY_SIZE:
        fail("Job array index too large. Job not submitted.")
    if not all(jobs(number) for number in re.findall(r"\d+", options.get("-w", ""))):
        fail("Dependency condition invalid or never satisfied. Job not submitted.")
    number = 101 + len({job["id"] for job in jobs()})
    slots = int(options["-n"])
    tile = int((re.findall(r"ptile=(\d+)", options["-R"]) or [slots])[0])
    for index in range(1, int(array[1]) + 1) if array else [0]:
        job = {"id": number, "index": index, "options": options, "command": command}
        shape = {"hosts": HOSTS[: slots // tile], "tile": tile, "throttle": array and array[2]}
        save(job, stat="PEND", queue=queue, reason=None, code=None, **shape)
        start_on(HOSTS[0], [os.path.realpath(__file__), "sbatchd", str(number), str(index)]).close()
    if "BSUB_QUIET" not in os.environ:
        print(
            f"Job <{number}> is submitted to {'' if '-q' in options else 'default '}queue <{queue}>."
        )


def may_start(job):
    """None if it never can."""
    for condition, number in re.findall(r"(\w+)\((\d+)\)", job["options"].get("-w", "")):
        states = {other["stat"] for other in jobs(number)}
        if condition == "done" and "EXIT" in states and "-ti" in job["options"]:
            return None
        met = {"done": {"DONE"}, "ended": {"DONE", "EXIT"}, "started": {"RUN", "DONE", "EXIT"}}
        if not states <= met[condition]:
            return False
    ahead = [o for o in jobs(job["id"]) if o["index"] < job["index"] and not has_ended(o)]
    return not job["throttle"] or len(ahead) < int(job["throttle"])


def kill_order(job):
    """A test may write another reason than bkill's."""
    with suppress(FileNotFoundError):
        return (STATE / f"{job['id']}.kill").read_text()
    return None


def sbatchd(words):
    [job] = [job for job in jobs(words[0]) if job["index"] == int(words[1])]
    while not (is_ready := may_start(job)) or kill_order(job):
        if is_ready is None or kill_order(job):
            return save(job, stat="EXIT", reason=kill_order(job) or "ORPHAN_SYSTEM")
        time.sleep(0.3)
    while (ending := execute(job)) == (int(job["options"].get("-Q", -1)), None):
        save(job, stat="PEND")
    code, reason = ending
    return save(job, stat="EXIT" if code or reason else "DONE", code=code, reason=reason)


def execute(job):
    options, mark = job["options"], f"{STATE}:{job['id']}:{job['index']}"
    hosts = "".join(f"{host} {job['tile']} " for host in job["hosts"])
    env = {"LSB_JOBID": str(job["id"]), "LSB_JOBINDEX": str(job["index"]), "LSB_MCPU_HOSTS": hosts}
    if gpus := re.match(r"num=(\d+)", options.get("-gpu", "")):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(int(gpus[1]))))
    save(job, stat="RUN")
    deadline, reason = time.monotonic() + float(options.get("-W", "inf")) * MINUTE, None

    def send(number):
        for host in job["hosts"]:
            start_on(host, [os.path.realpath(__file__), "signal_job", mark, str(number)]).recv(1)

    with open(options["-o"], "a") as report:
        env = {**os.environ, **env, "LSF_STAND_IN_JOB": mark}
        process = subprocess.Popen(
            job["command"], shell=True, env=env, stdout=report, stderr=report
        )
    while process.poll() is None and not reason:
        time.sleep(0.1)
        reason = kill_order(job) or ("RUNLIMIT" if time.monotonic() > deadline else None)
    first = [signal.SIGUSR2] * (reason == "RUNLIMIT")
    for number in (*first, signal.SIGINT, signal.SIGTERM) if reason else ():
        if process.poll() is None:
            send(int(number))
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
    send(int(signal.SIGKILL))
    status = process.wait()
    return (status if status >= 0 else 128 - status), reason


def signal_job(words):
    """LSF signals every process of a job, whatever its group."""
    for file in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"LSF_STAND_IN_JOB={words[0]}".encode() in file.read_bytes().split(b"\0"):
                os.kill(int(file.parent.name), int(words[1]))


def blaunch(words):
    options, argv = parse(words)
    if options["-z"] not in os.environ["LSB_MCPU_HOSTS"].split():
        fail(f"blaunch: host <{options['-z']}> is not part of the job's allocation")
    argv = argv if "-no-shell" in options else ["sh", "-c", " ".join(argv)]
    sys.exit(start_on(options["-z"], argv, [1, 2]).recv(1)[0])


def ending_of(job):
    return f"TERM_{job['reason']}: {REASONS[job['reason']]}" if job["reason"] else ""


def bjobs(words):
    options, numbers = parse(words)
    records = []
    for number in numbers or ["*"]:
        found = [job for job in jobs(number) if not (STATE / f"{job['id']}.forgotten").exists()]
        if numbers and not found:
            records.append({"JOBID": number, "ERROR": f"Job <{number}> is not found"})
        for job in found:
            has_run = job["stat"] != "PEND"
            why = "Job dependency condition not satisfied;" * ("-w" in job["options"])
            fields = {
                "jobid": job["id"],
                "jobindex": job["index"],
                "stat": job["stat"],
                "queue": job["queue"],
                "slots": job["options"]["-n"] * has_run,
                "exec_host": ":".join(f"{job['tile']}*{h}" for h in job["hosts"]) * has_run,
                "exit_code": job["code"] or "",
                "exit_reason": ending_of(job),
                "job_description": job["options"]["-Jd"],
                "pend_reason": "" if has_run else why or "New job is waiting for scheduling;",
            }
            if options.get("-Jd") in (None, job["options"]["-Jd"]):
                records.append({name.upper(): str(fields[name]) for name in options["-o"].split()})
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))
    sys.exit(255 * any("ERROR" in record for record in records))


def bhist(words):
    for job in (job for number in parse(words)[1] for job in jobs(number) if has_ended(job)):
        name = f"{job['id']}[{job['index']}]" if job["index"] else job["id"]
        exited = [f"Exited with exit code {job['code']}.", f"Completed <exit>; {ending_of(job)};"]
        events = ["Done successfully."] if job["stat"] == "DONE" else exited
        lines = [f"Job <{name}>, User <alice>, Command <{job['command']}>"]
        for line in lines + [f"Mon Mar  2 10:00:00: {event}" for event in events]:
            rest = (line[start : start + 58] for start in range(79, len(line), 58))
            print(f"\n{' ' * 21}".join([line[:79], *rest]))


def bkill(words):
    if not jobs(words[0]):
        fail(f"Job <{words[0]}>: No matching job found")
    if all(map(has_ended, jobs(words[0]))):
        fail(f"Job <{words[0]}>: Job has already finished")
    (STATE / f"{words[0]}.kill").write_text("OWNER")
    print(f"Job <{words[0]}> is being terminated")


def bparams(_):
    print(f"lsb.params configuration at Mon Mar  2 10:00:00\n\tMAX_JOB_ARRAY_SIZE = {ARRAY_SIZE}")


if __name__ == "__main__":
    name, *arguments = [Path(sys.argv[0]).name, *sys.argv[1:]][Path(sys.argv[0]).name == "lsf.py" :]
    globals()[name](arguments)
