"""Renders SkyPilot's task, and reads what its commands print. It reads only keep_alive.sh."""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import Literal

from bundle_runner.errors import BundleError, HostError, quoted
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.config.resources import Resources
from bundler.config.units import counted, parse_time

_ROUNDING = 0.005  # SkyPilot shows whole cents.
_CHOSEN = regex(r"^ *(\S+(?: \(.*?\))?) +(\S+) +(\S+) +(\S+) +(\S+) +(\d+\.\d+) +✔", re.MULTILINE)


@frozen
class SkyPilotSettings:
    provider: Literal["aws", "gcp", "azure", "lambda"]
    instance_type: str | None = None  # Otherwise the cheapest that has the job's resources.
    gpu: str | None = None  # A kind, such as L4. `--gpus` counts them.
    region: str | None = None
    spot: bool = False
    disk_gb: int | None = None
    key_file: str | None = None  # A private key to log in with, beside SkyPilot's own.
    startup_timeout: str = "20m"
    idle: str = "10m"
    keep: bool = False
    hold: str | None = None  # How long a machine that cannot be stopped waits with a result.
    sky: str = "sky"  # The program.

    def __post_init__(self) -> None:
        for name in ("startup_timeout", "idle", "hold"):
            if (text := getattr(self, name)) is not None:
                parse_time(text, name)
        for name in ("instance_type", "gpu", "region"):
            if (text := getattr(self, name)) is not None and not re.fullmatch(r"\w[\w.-]*", text):
                hint = 'write gpu = "L4", and count them with --gpus' if name == "gpu" else None
                raise BundleError(f"{name} {text!r} is not a name", hint or "use the provider's")
        if self.disk_gb is not None and self.disk_gb < 1:
            raise BundleError("disk_gb is below 1", "leave it out for SkyPilot's default")
        if self.spot and self.provider == "lambda":
            raise BundleError("Lambda has no spot machines", "remove `spot`")
        if self.hold and self.keep:
            raise BundleError("hold deletes a machine, and keep keeps it", "remove one of the two")
        if self.hold and self.can_stop:
            raise BundleError(
                "hold is for machines that cannot be stopped, and these can",
                "remove it: an idle machine is stopped, and its disk keeps the result",
            )

    @property
    def can_stop(self) -> bool:
        """The others can only be deleted, with their disks."""
        return self.provider == "gcp" or (self.provider != "lambda" and not self.spot)

    @property
    def held_for(self) -> str | None:
        """With no limit, a dead laptop would mean a bill with none."""
        return None if self.can_stop or self.keep else self.hold or "24h"

    @property
    def idle_minutes(self) -> int:
        return -(-parse_time(self.idle) // 60)


@frozen
class Quote:
    place: str
    instance: str
    cpus: str
    gib: str
    gpus: str  # As L4:2, or a dash.
    dollars: float  # An hour, for all the nodes.

    @property
    def region(self) -> str:
        """SkyPilot may name a zone: us-east-1a on AWS, us-central1-a on GCP."""
        return re.sub(r"(?<=\d)-?[a-z]$", "", self.place.partition("(")[2].rstrip(")"))


def render_task(
    settings: SkyPilotSettings, asked: Resources, public_key: str = "", agreed: Quote | None = None
) -> dict[str, object]:
    nodes = asked.nodes or 1
    if asked.gpus and not (settings.gpu or settings.instance_type):
        hint = 'name their kind in the profile\'s backend table: gpu = "L4", or an instance_type'
        raise BundleError("--gpus does not say which GPUs to rent", hint)
    gpus = 1 if asked.gpus is None else asked.gpus
    autostop = {"idle_minutes": settings.idle_minutes, "down": not settings.can_stop}
    # Left free, SkyPilot would go on from what is sold out to what is dearer than was agreed.
    region = settings.region or (agreed and agreed.region)
    resources = {
        "infra": f"{settings.provider}/{region}" if region else settings.provider,
        "instance_type": settings.instance_type,
        "accelerators": f"{settings.gpu}:{gpus}" if settings.gpu and gpus else None,
        "cpus": f"{asked.cpus}+" if asked.cpus else None,
        "memory": f"{asked.mem_mib / 1024:g}+" if asked.mem_mib else None,
        "use_spot": settings.spot,
        "disk_size": settings.disk_gb,
        "autostop": autostop if settings.can_stop or not settings.keep else None,
        "max_hourly_cost": round((agreed.dollars + _ROUNDING) / nodes, 4) if agreed else None,
    }
    unheld = 0 if settings.can_stop else "forever"
    hold = parse_time(settings.held_for) if settings.held_for else unheld
    variables = {
        "quiet_minutes": settings.idle_minutes,
        "hold_seconds": hold,
        "public_key": public_key,
    }
    lines = [f"{name}={shlex.quote(str(value))}\n" for name, value in variables.items()]
    return {
        "num_nodes": nodes,
        "resources": {key: value for key, value in resources.items() if value is not None},
        "run": "".join(lines) + Path(__file__).with_name("keep_alive.sh").read_text(),
    }


def read_quote(output: str, asked: Resources) -> Quote:
    row = _CHOSEN.search(output)
    if not row:
        hint = "nothing was rented; this version of bundle reads the table of SkyPilot 0.14"
        raise HostError(f"SkyPilot named no price{quoted(output)}", hint)
    quote = Quote(row[1], row[2], row[3], row[4], row[5], float(row[6]))
    if float(quote.gpus.partition(":")[2] or 0) < (asked.gpus or 0):
        message = f"{quote.instance} has fewer GPUs than --gpus {asked.gpus}"
        raise BundleError(message, "ask for fewer, or set another instance_type")
    return quote


def describe_terms(settings: SkyPilotSettings, quote: Quote, nodes: int) -> str:
    parts = [f"{quote.cpus} CPUs", f"{quote.gib} GB"]
    if quote.gpus != "-":
        parts.append(quote.gpus)
    idle = counted(settings.idle_minutes, "idle minute")
    if settings.keep:
        until = f"stopped after {idle}" if settings.can_stop else "billed until you delete it"
        ending = f"It is kept after the job, and {until}."
    else:
        deleted = f"deleted with the result after {settings.held_for}"
        away = f"stopped after {idle}" if settings.can_stop else deleted
        ending = f"It is deleted once the result is here; if you are away, it is {away}."
    return (
        f"{nodes} x {quote.instance} ({', '.join(parts)}) on {quote.place} costs "
        f"${quote.dollars:.2f} an hour, plus disks and traffic. {ending}"
    )


def read_request_id(output: str) -> str:
    if found := re.search(r"Submitted sky\.launch request: (\S+)", output):
        return found[1]
    raise HostError(f"SkyPilot did not take the request{quoted(output)}", "see `sky api status`")


def read_state(output: str, name: str) -> str | None:
    """UP, STOPPED or another of SkyPilot's words. Returns None if there is no such cluster."""
    start = re.search(r"^\[(\]|$)", output, re.MULTILINE)  # Remarks come before the list.
    try:
        clusters, _ = json.JSONDecoder().raw_decode(output[start.start() :] if start else "")
        return next((str(each["status"]) for each in clusters if each["name"] == name), None)
    except (ValueError, KeyError):
        message = f"SkyPilot's status cannot be read{quoted(output)}"
        raise HostError(message, f"see `sky status {name}`") from None
