"""What is known of each cluster's GPUs: from its own description, and from the jobs it has run."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.rundir import Card
from bundle_runner.frozen import frozen
from bundle_runner.system.hardware import parse_cards
from bundler.config.clusters import Address
from bundler.config.files import locked, state_folder
from bundler.config.resources import Resources
from bundler.jobs.site import Site
from bundler.jobs.survey import backend_of, lines_of

# The names that sites give to NVIDIA's cards, by compute capability.
_MODELS = {
    37: "k80",
    52: "m40|m60",
    60: "p100",
    61: "p40|p4|1080(?:ti)?|titanxp",
    70: "v100s?|titanv",
    75: "t4|2080(?:ti)?|titanrtx",
    80: "a100|a30|a800",
    86: "a40|a10g?|a16|a[456]000|a[45]500|30[89]0",
    89: "l4|l40s?|4090|6000ada",
    90: "g?h[12]00|h800",
    100: "g?b[23]00",
    120: "5090|pro_?6000",
}
_AROUND_A_MODEL = r"(?:(?<![a-z0-9])|(?<=[gr]tx)|(?<=gpu)|(?<=tesla)|(?<=nvidia))({})(?![0-9])"
_NAMED_DRIVER = r"(?:driver|drv)[\W_]*(\d{3})(?![0-9])"


@frozen
class _Observation:
    partition: str  # Empty for a job that names none.
    card: Card
    time: float


@frozen
class _Known:
    observations: tuple[_Observation, ...] = ()
    format: int = 1


def cards_for(site: Site, asked: Resources, may_log_in: bool) -> list[Card]:
    """The kinds of card that a job with these resources may get. Empty means unknown."""
    if may_log_in and not _file_for(site.address).exists():
        learn_from_description(site)
    names = {asked.partition or "", *(asked.partition or "").split(",")}
    cards = [each.card for each in _load(site.address).observations if each.partition in names]
    if named := cards_named_in(f"{asked.gpu_type or ''} {asked.constraint or ''}"):
        # A site most often has one driver, so a card that no job has seen gets the others'.
        driver = min((card.driver for card in cards if card.driver), default=None)
        known = {_kind(card): card for card in cards if card.driver}
        cards = [known.get(_kind(card), replace(card, driver=driver)) for card in named]
    return list(dict.fromkeys(cards))


def learn_from_description(site: Site) -> dict[str, list[Card]]:
    """Asks the site, and forgets the cards that it no longer names. Returns them by partition."""
    backend = site.backend if site.cluster.scheduler else backend_of(site.host, site.cluster)
    script = backend.gpus_script
    # A job on a host with no scheduler starts with no login shell, and so does this.
    is_login, now = not backend.scheduler_type.capabilities.has_runner_queue, time.time()
    lines = lines_of(site.host, site.cluster, script, is_login) if script else []
    described = [_Observation("", card, now) for card in parse_cards("\n".join(lines))]
    for partition, _, text in (line.partition("|") for line in lines if "|" in line):
        for name in {partition.rstrip("*"), *([""] if partition.endswith("*") else [])}:
            described += [_Observation(name, card, 0) for card in cards_named_in(text)]
    kinds = {(each.partition, _kind(each.card)) for each in described}
    partitions = {each.partition for each in described}
    with locked("gpus"):
        kept = [
            each
            for each in _load(site.address).observations
            if each.partition not in partitions or (each.partition, _kind(each.card)) in kinds
        ]
        _save(site.address, [*described, *kept])
    return known_cards(site.address)


def known_cards(address: Address) -> dict[str, list[Card]]:
    found: dict[str, list[Card]] = {}
    for each in _load(address).observations:
        found.setdefault(each.partition, []).append(each.card)
    return found


def describe_cards(known: Mapping[str, Sequence[Card]]) -> Iterator[str]:
    for partition, cards in sorted(known.items()):
        if partition or len(known) == 1:
            yield f"{partition} has " * bool(partition) + ", ".join(map(str, cards))


def remember(address: Address, seen: Iterable[tuple[str, Card]], when: float) -> None:
    """`seen` are the cards that a job has reported, each with its partition."""
    with suppress(OSError), locked("gpus"):  # A full disk must not keep a job from being watched.
        _save(
            address, [*_load(address).observations, *(_Observation(*each, when) for each in seen)]
        )


def cards_named_in(text: str) -> list[Card]:
    """For a GPU's type, a node's features, or a constraint."""
    text = text.lower()
    driver = re.search(_NAMED_DRIVER, text)

    def named(pattern: str) -> Iterator[str]:
        return (found[1] for found in re.finditer(_AROUND_A_MODEL.format(pattern), text))

    cards = [Card(name, "AMD") for name in named(r"mi\d{2,3}[ax]?")]
    for capability, pattern in _MODELS.items():
        cards += [Card(n, "NVIDIA", capability, driver and int(driver[1])) for n in named(pattern)]
    return list({_kind(card): card for card in cards}.values())


def _kind(card: Card) -> tuple[str, int | None]:
    return card.vendor, card.capability


def _save(address: Address, observations: Iterable[_Observation]) -> None:
    """Keeps the latest observation of each kind of card."""
    latest = {(s.partition, _kind(s.card)): s for s in sorted(observations, key=lambda s: s.time)}
    records.publish(_file_for(address), records.encode(_Known(tuple(latest.values()))))


def _load(address: Address) -> _Known:
    with suppress(FileNotFoundError, BundleError):  # It can all be learnt again.
        return records.decode(_Known, _file_for(address).read_bytes(), "the GPUs' record", 1)
    return _Known()


def _file_for(address: Address) -> Path:
    return state_folder("gpus") / f"{records.identify([address.name, address.host])}.json"
