"""Reads `#SBATCH` lines and sbatch's command line, as Slurm's `src/sbatch/opt.c` does."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import Directive

COMMAND_LINE = "the command"

Word = tuple[str, str]  # Where it stands, and its text.

_NAMES_WITH_VALUES = """
    account acctg-freq array batch bb bbf begin chdir cluster cluster-constraint clusters comment
    constraint container container-id context core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution error exclude export export-file
    extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task
    gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label
    mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition
    prefer priority profile qos reservation segment signal sockets-per-node switches
    tasks-per-node thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid
    wait-all-nodes wckey wrap
"""
_NAMES_OF_SWITCHES = """
    consolidate-segments contiguous help hold ignore-pbs no-requeue overcommit oversubscribe
    parsable quiet reboot requeue spread-job spread-segments stepmgr test-only usage use-min-nodes
    verbose version wait
"""
_SHORT_NAMES = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency
    e:error F:nodefile G:gpus H:hold h:help i:input J:job-name k:no-kill L:licenses M:clusters
    m:distribution N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet q:qos S:core-spec
    s:oversubscribe t:time V:version v:verbose W:wait w:nodelist x:exclude
"""
# These take a value only after `=`.
_MAY_HAVE_VALUES = "exclusive get-user-env nice no-kill oom-kill-step propagate resv-ports"
_WITH_VALUES, _SWITCHES = _NAMES_WITH_VALUES.split(), _NAMES_OF_SWITCHES.split()
KNOWN = (*_WITH_VALUES, *_MAY_HAVE_VALUES.split(), *_SWITCHES)
_SHORT = dict(pair.split(":") for pair in _SHORT_NAMES.split())
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}


def sbatch_directives(lines: Iterable[Word]) -> list[Directive]:
    """The words of all lines are read as one command line, so a value may be on the next line."""
    words = []
    for where, line in lines:
        if found := re.match(r"#SBATCH|#SLURM(?=\s+-)", line):
            rest = line[found.end() :]
            if re.match(r"(?i)\s*(hetjob|packjob|:)(\s|$)", rest):
                message = (
                    f"{where} starts another part of a heterogeneous job, which cannot be shipped"
                )
                raise BundleError(message, "ask for what the largest part needs, on each node")
            words += [(where, word) for word in _words_of(rest, where)]
    directives, others = read_options(words)
    if others:
        where, word = others[0]
        raise BundleError(
            f"{where} has {word!r}, which is no option of sbatch",
            "put quotes around a value that has spaces, and a # before a comment",
        )
    return directives


def read_options(words: Sequence[Word]) -> tuple[list[Directive], list[Word]]:
    """As `getopt_long`. Also returns the words from the first one that is no option."""
    directives, rest = [], list(words)
    while rest and re.match(r"-.", rest[0][1]):
        where, word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            spelled, has_value, given = word[2:].partition("=")
            name, value = _long_name(spelled, where), given if has_value else None
        elif name := _SHORT.get(word[1], ""):
            value = word[2:] or None
            if value and name in _SWITCHES:  # More short options follow in the same word.
                rest.insert(0, (where, f"-{value}"))
                value = None
        else:
            raise BundleError(
                f"{where} has {word}, which is no option of sbatch", "see `man sbatch`"
            )
        if value is None and name in _WITH_VALUES:
            if not rest:
                raise BundleError(f"{where} gives {word} no value", f"write --{name}=VALUE")
            value = rest.pop(0)[1]
        elif value is not None and name in _SWITCHES:
            raise BundleError(f"{where} gives --{name} a value, and it takes none", "remove that")
        text = f"--{name}" if value is None else f"--{name}={shlex.quote(value)}"
        directives.append(Directive("slurm", _SYNONYMS.get(name, name), value, text, where))
    return directives, rest


def _long_name(spelled: str, where: str) -> str:
    """sbatch takes the start of a name for the whole, and a site's plug-ins add names."""
    if spelled in KNOWN:
        return spelled
    meant = sorted(name for name in KNOWN if name.startswith(spelled))
    if len(meant) == 1:
        return meant[0]
    if meant:
        raise BundleError(f"{where} has --{spelled}, which is ambiguous", f"write --{meant[0]}")
    near = suggest(spelled, KNOWN, "", cutoff=0.8)
    if near or not re.fullmatch(r"[a-z][a-z0-9-]+", spelled):
        message = f"{where} has --{spelled}, which is no option of sbatch"
        raise BundleError(message, near or "see `man sbatch`")
    return spelled


def _words_of(line: str, where: str) -> Iterator[str]:
    """Unlike a shell, sbatch expands nothing, and takes a `#` inside a word for a comment."""
    word, quote, is_escaped = "", "", False
    for character in line:
        if is_escaped:
            word, is_escaped = word + character, False
        elif character == "\\":
            is_escaped = True
        elif quote:
            word, quote = (word, "") if character == quote else (word + character, quote)
        elif character in "\"'":
            quote = character
        elif character == "#":
            break
        elif not character.isspace():
            word += character
        elif word:
            yield word
            word = ""
    if quote:
        raise BundleError(f"{where} has a {quote} that is not closed", "close it")
    yield from filter(None, [word])
