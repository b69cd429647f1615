"""Reads the headers of LSF and Grid Engine, and gives each option the name that sbatch has."""

from __future__ import annotations

import re
import shlex
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Directive
from bundler.config.headers.sbatch import Word

_LSF_SWITCHES = ("B", "H", "hl", "I", "Ip", "Is", "K", "N", "r", "rn", "x")
_LSF_NAMES = {"q": "partition", "P": "account", "cwd": "chdir", "i": "input", "n": "cpus-per-task"}
_LSF_NAMES |= {"o": "output", "oo": "output", "e": "error", "eo": "error", "env": "export"}
_LSF_NAMES |= {"r": "requeue", "rn": "no-requeue", "L": "get-user-env", "K": "wait"}
_SGE_SWITCHES = ("cwd", "h", "hard", "notify", "soft", "terse", "V")
_SGE_NAMES = {"q": "partition", "P": "account", "N": "job-name", "wd": "chdir", "v": "export"}
_SGE_NAMES |= {"o": "output", "e": "error", "i": "input"}
# A job always starts in its own folder, with the script's shell, and gets the variables it reads.
_SGE_ALWAYS_SO = ("cwd", "hard", "notify", "S", "terse", "V")
_SGE_MEMORY = (
    "h_vmem",
    "s_vmem",
    "mem_free",
    "m_mem_free",
    "mem",
    "h_data",
    "h_rss",
    "virtual_free",
)
_SGE_PLACEHOLDERS = {"JOB_ID": "%A", "TASK_ID": "%a", "JOB_NAME": "%x", "USER": "%u"}
_SGE_PLACEHOLDERS |= {"HOSTNAME": "%N", "HOME": "~"}


def bsub_directives(lines: Iterable[Word]) -> list[Directive]:
    found = [d for each in _options("lsf", "#BSUB", lines, _LSF_SWITCHES) for d in _of_lsf(each)]
    slots = next((each for each in reversed(found) if each.name == "cpus-per-task"), None)
    span = next((each for each in found if each.name == "nodes"), None)
    per_host = re.fullmatch(r"ptile=([1-9]\d*)", span.value or "") if span else None
    if span and per_host and slots and (slots.value or "").isdecimal():
        total, most = int(slots.value or 1), int(per_host[1])
        changed = {span: str(-(-total // most)), slots: str(min(total, most))}
        return [replace(each, value=changed.get(each, each.value)) for each in found]
    return [replace(each, value="1") if each is span and per_host else each for each in found]


def qsub_directives(lines: Iterable[Word]) -> list[Directive]:
    options = list(_options("sge", r"#\$(?=\s+-[A-Za-z])", lines, _SGE_SWITCHES))
    given = {each.name: each for each in options}
    found = [d for each in options for d in _of_sge(each, given)]
    # Grid Engine keeps a job's errors apart from its output, unless `-j y` joins them.
    is_joined = "-j" in given and (given["-j"].value or "").startswith("y")
    if is_joined:
        return [each for each in found if each.name != "error"]
    if "-o" in given and "-e" not in given:
        found.append(replace(given["-o"], name="error", value="%x.e%A"))
    return found


def _options(
    scheduler: str, mark: str, lines: Iterable[Word], switches: Container[str]
) -> Iterator[Directive]:
    for where, line in lines:
        if not (found := re.match(mark, line)):
            continue
        try:
            words = shlex.split(line[found.end() :], comments=True)
        except ValueError:
            raise BundleError(f"{where} has a quote that is not closed", "close it") from None
        while words:
            name = words.pop(0)
            count = 0 if name[1:] in switches else 2 if name == "-pe" else 1
            if not re.fullmatch(r"-[A-Za-z]\w*", name) or len(words) < count:
                message = f"{where} has {name!r}, which is no option, or lacks its value"
                raise BundleError(message, "write a space between an option and its value")
            values, words = words[:count], words[count:]
            text = shlex.join([name, *values])
            yield Directive(scheduler, name, " ".join(values) if count else None, text, where)


def _of_lsf(option: Directive) -> Iterator[Directive]:
    key, value = option.name[1:], option.value or ""

    def meaning(name: str, value: str | None, text: str = option.text) -> Directive:
        return replace(option, name=name, value=value, text=text)

    if key == "J":
        name, indices, throttle = re.findall(r"^(.*?)(?:\[(.*)\](%\d+)?)?$", value)[0]
        yield meaning("job-name", name)
        yield from [meaning("array", indices + throttle)] if indices else []
    elif key == "W":  # As [HOURS:]MINUTES.
        yield meaning("time", f"{value}:00" if ":" in value else value)
    elif key == "M":
        yield meaning("mem-per-cpu", value)
    elif key == "gpu":
        count = re.search(r"\bnum=(\d+)(/host)?(?=:|$)", value)
        yield meaning("gres", f"gpu:{count[1] if count else 1}")
        if rest := (value.replace(count[0], "") if count else value).strip(":-"):
            yield meaning("-gpu", rest.replace("::", ":"))
    elif key == "R":
        for part in re.findall(r"\w+\[[^\]]*\]|[^\[\]]+$", value):
            text = f"-R {shlex.quote(part)}"
            if span := re.fullmatch(r"span\[(?:hosts=(1)|(ptile=\d+))\]", part):
                yield meaning("nodes", span[1] or span[2], text)
            elif memory := re.fullmatch(r"rusage\[mem=(\w+)(/host|/job)?(?:/task)?\]", part):
                yield meaning("mem" if memory[2] else "mem-per-cpu", memory[1], text)
            elif select := re.fullmatch(r"select\[(.*)\]|([^\[]+)", part):
                yield meaning("constraint", (select[1] or select[2]).strip(), text)
            else:
                yield meaning("-R", part, text)
    elif _LSF_NAMES.get(key) in ("output", "error", "input"):
        yield meaning(_LSF_NAMES[key], value.replace("%J", "%A").replace("%I", "%a"))
    else:
        yield meaning(_LSF_NAMES.get(key, option.name), option.value)


def _of_sge(option: Directive, given: dict[str, Directive]) -> Iterator[Directive]:
    key, value = option.name[1:], option.value or ""

    def meaning(name: str, value: str | None, text: str = option.text) -> Directive:
        return replace(option, name=name, value=value, text=text)

    if key == "l":
        for request in value.split(","):
            resource, _, amount = request.partition("=")
            text = f"-l {shlex.quote(request)}"
            if resource == "h_rt":  # Seconds, or H:M:S in which a part may be empty.
                parts = ["0", "0", *(part or "0" for part in amount.split(":"))]
                yield meaning("time", ":".join(parts[-3:]), text)
            elif resource in _SGE_MEMORY:
                yield meaning("mem-per-cpu", amount, text)
            elif resource in ("gpu", "gpus", "ngpus"):
                yield meaning("gres", f"gpu:{amount if amount.isdecimal() else 1}", text)
            else:
                yield meaning("-l", request, text)
    elif key == "pe":  # A range of slots asks for its first at least.
        yield meaning("cpus-per-task", value.split()[-1].partition("-")[0] or "1")
    elif key == "t":
        yield meaning("array", value + (f"%{given['-tc'].value}" if "-tc" in given else ""))
    elif key == "r":
        yield meaning("requeue" if value.startswith("y") else "no-requeue", None)
    elif key in ("o", "e", "i"):
        names = rf"\$\{{?({'|'.join(_SGE_PLACEHOLDERS)})\}}?"
        pattern = re.sub(names, lambda m: _SGE_PLACEHOLDERS[m[1]], value.replace("%", "%%"))
        own_name = f"%x.{key}%A" + (".%a" if "-t" in given else "")
        yield meaning(_SGE_NAMES[key], pattern + (own_name if pattern.endswith("/") else ""))
    elif key not in (*_SGE_ALWAYS_SO, "j", "tc"):
        yield meaning(_SGE_NAMES.get(key, option.name), option.value)
