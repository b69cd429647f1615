"""Calls that the cache answers are written into a new run as done, so that no job makes them."""

from __future__ import annotations

from dataclasses import replace

from bundle_runner.formats import journal, records, rundir
from bundler.jobs.request import Request
from bundler.jobs.work import calls_of
from bundler.transport.base import Host, Upload


def tasks_to_run(request: Request) -> list[int]:
    calls = calls_of(request.work)
    if calls is None or calls.count is None:
        return [0]
    tasks = range(calls.tasks)
    return [
        task for task in tasks if any(call not in request.known for call in calls.of_task(task))
    ]


def write_known_calls(host: Host, request: Request, folder: str) -> None:
    calls = calls_of(request.work)
    if calls is None or not request.known:
        return
    journals: dict[int, list[bytes]] = {}
    files = {}
    for call, (entry, origin) in sorted(request.known.items()):
        task, name = calls.task_of(call), entry.file and f"{journal.RESULT_PREFIX}{call}.pkl"
        journals.setdefault(task, []).append(
            records.encode(replace(entry, call=call, round=0, file=name)) + b"\n"
        )
        if name:
            files[f"{rundir.task_folder(task)}/{name}"] = f"{origin}/{entry.file}"
    if files:
        host.link(folder, files)
    done, to_run = records.encode(rundir.Outcome("succeeded")), set(tasks_to_run(request))
    uploads = []
    for task, lines in journals.items():
        place = f"{folder}/{rundir.task_folder(task)}"
        uploads.append(Upload.of(f"{place}/{rundir.JOURNAL}", b"".join(lines)))
        uploads += [] if task in to_run else [Upload.of(f"{place}/{rundir.OUTCOME}", done)]
    host.put(uploads)
