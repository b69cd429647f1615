"""Does one piece of work, and prints its seconds, SSH round trips, scheduler calls and memory."""

import json
import os
import random
import resource
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import bundler
from bundler.api.building import file_of
from bundler.cli import main
from bundler.launch.history import HISTORY
from bundler.launch.options import read_request
from bundler.launch.request import Progress
from bundler.transport import agent

counts = Counter(trips=0, scheduler=0)
send, fill = agent._Stream.send, agent._Stream._fill


def counted_send(stream, request, chunks=()):
    stream.is_waiting = True
    counts["scheduler"] += request.get("argv", [""])[0] in ("sbatch", "squeue", "sinfo", "sacct")
    counts["scheduler"] += 4 * ("scontrol show config" in str(request.get("argv")))
    send(stream, request, chunks)


def counted_fill(stream):
    counts["trips"] += vars(stream).pop("is_waiting", False)
    fill(stream)


def sent_kb():
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if "eth0" in line]
    return int(line.split()[9]) / 1000


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def ship(target):
    sys.argv[1:] = ["ship", target]
    with suppress(SystemExit):
        main()
    return {}


def upload(megabytes):
    """From the login to the end of the upload."""
    marks = {}

    class Marks(Progress):
        def done(self, phase, text):
            marks[phase] = (time.perf_counter(), dict(counts))

    with open("data", "wb") as file:
        for _ in range(int(megabytes)):
            file.write(os.urandom(1_000_000))
    bundle = file_of(bundler.build("main:run", include=["data"], python="3.12"))
    request = read_request({}, "").with_bundle(bundle)
    start = time.perf_counter()
    HISTORY.launch(request, Marks()).result()
    (end, tally), before = marks["upload"], sent_kb()
    HISTORY.launch(request, Marks()).result()
    return {"seconds": end - start, **tally, "again": sent_kb() - before}


def spread(count):
    square = bundler.remote(lambda x: x * x, python="3.12")
    square(0)
    time.sleep(1 + random.random())  # Slurm looks at its queue once a second.
    counts.clear()
    numbers = range(int(count))
    return {"seconds": timed(lambda: square.map(numbers, calls_per_job=len(numbers) // 4).result())}


def call(count):
    with bundler.Executor(max_workers=1, python="3.12") as pool:
        pool.submit(abs, 0).result()
        counts.clear()
        times = [timed(lambda: pool.submit(abs, 1).result()) for _ in range(int(count))]
        each = {key: round(counts[key] / len(times), 1) for key in ("trips", "scheduler")}
        return {"seconds": statistics.median(times), **each}


def call_many(count):
    with bundler.Executor(max_workers=2, python="3.12") as pool:
        return {"seconds": timed(lambda: sum(pool.map(abs, range(int(count)))))}


agent._Stream.send, agent._Stream._fill = counted_send, counted_fill
WAYS = {"ship": ship, "upload": upload, "map": spread, "executor": call, "executor-map": call_many}
found = WAYS[sys.argv[1]](sys.argv[2])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps({"trips": counts["trips"], "scheduler": counts["scheduler"], "mb": peak, **found}))
