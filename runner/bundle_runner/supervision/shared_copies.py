"""Saves the space of the inherited files that a job has left as they were."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats import records, rundir
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.reused_files import inheritance_of, is_small, walk
from bundle_runner.supervision.saved_paths.checksums import Checksums


def link_unchanged_inherited(run: Run, home: Path) -> None:
    """Replaces copies with hard links, in a working folder that is done with."""
    inputs = read_if_there(rundir.Inputs, home / rundir.INPUTS)
    if not inputs:
        return
    spare, found = home / f".{os.urandom(6).hex()}.partial", inheritance_of(run, is_first=True)
    relocated, stamps = set(inputs.relocated), dict[str, tuple[int, ...]]()
    checksums = Checksums(path for path in walk(home / rundir.WORK) if path.is_file())
    for place in found.final:
        copy, original = home / rundir.WORK / place, found.files[place]
        with suppress(OSError):  # The job has removed it, or the file system has no such links.
            laid, now, theirs = inputs.files.get(place), rundir.stamp(copy), rundir.stamp(original)
            is_unchanged = laid in (now, rundir.RESUMED) and now[1] == theirs[1]
            is_alike = now == theirs
            # A large file is linked although its paths differ, since each later job changes them.
            if place in relocated:
                is_alike = is_unchanged and not (is_small(copy) or checksums.cover(copy))
            if is_unchanged and is_alike and not os.path.samefile(copy, original):
                os.link(original, spare)
                os.replace(spare, copy)
                stamps |= {place: theirs} if laid == now != theirs else {}
    # A point's folder has a copy of the record.
    for folder in {home, (home / rundir.WORK).resolve().parent} if stamps else ():
        if record := read_if_there(rundir.Inputs, folder / rundir.INPUTS):
            linked = replace(record, files=record.files | stamps)
            records.publish(folder / rundir.INPUTS, records.encode(linked))
