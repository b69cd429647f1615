"""What it means when the API server refuses an object."""

from __future__ import annotations

import re
from fractions import Fraction

from bundle_runner.lazy import regex
from bundler.backends.kubernetes.kubectl import LocalCommand, Run
from bundler.transport.base import Reply

# Two requests were counted against one quota at once, and this one made nothing.
_CONFLICT = r"cannot be fulfilled on \S*resourcequotas"
_TRIES = 5
_LIMIT_RANGE = r"(maximum|minimum) \S+ usage per|limit to request ratio"
_LASTING = (
    ("must specify", "the namespace's quota needs each amount: give --cpus and --mem"),
    (
        _LIMIT_RANGE,
        "keep --cpus, --mem and --gpus within what `kubectl describe limitrange` shows",
    ),
    (
        "no PriorityClass with name",
        "check --qos; `kubectl get priorityclasses` lists the names",
    ),
    # That of a new namespace, `default`, is made a moment after it.
    (r'serviceaccount "(?!default")[^"]*" not found', "check the profile's `service_account`"),
    ("violates PodSecurity", "set `run_as_user` in the profile to a uid above 0"),
    (r"\bis invalid: ", "check the flags and the profile's `backend` table"),
)
_QUOTA = regex(r"exceeded quota: \S+, requested: (\S+), used: \S*, limited: (\S+)")
_AMOUNT = regex(r"([\w./-]+)=([\d.]+(?:e\d+)?)([a-zA-Z]*)")
_FACTORS = {
    "m": Fraction(1, 1000),
    **{unit: Fraction(1000**power) for power, unit in enumerate(("", *"kMGTPE"))},
    **{f"{unit}i": Fraction(1024**power) for power, unit in enumerate("KMGTPE", 1)},
}
_HINTS = (
    (_CONFLICT, "many objects are being made in the namespace at once; try again"),
    ("exceeded quota", "wait for other jobs to end; `kubectl describe quota` shows what is used"),
    ("denied (the )?request", "a policy of the cluster forbids it; ask its administrator"),
    ("failed calling webhook", "a webhook of the cluster is down; tell its administrator"),
    ("x509: ", "the cluster's certificate is not trusted; get its kubeconfig again"),
    (r"\(unauthorized\)|logged in|(getting|provide) credentials", "log in to the cluster again"),
    (r"namespaces? \S+ (not found|because it is being)", "check the profile's `namespace`"),
    (
        r'context (was not found|"[^"]*" does not exist|is not set)|current-context',
        "check the profile's `context`; `kubectl config get-contexts` lists them",
    ),
    (
        r"cannot \w+ resource",
        "ask for the `edit` role in the namespace, or name another `namespace`",
    ),
    ("unknown field", "the cluster must run Kubernetes 1.29 or later"),
)


def run_past_conflicts(run: Run, creation: LocalCommand) -> Reply:
    for _ in range(_TRIES):
        reply = run(creation)
        if not (reply.status and re.search(_CONFLICT, reply.output)):
            break
    return reply


def remedy_for(refusal: str, pods: int = 1) -> str | None:
    """What to change so that this many pods can be made together. None if waiting may do."""
    if quota := _QUOTA.search(refusal):
        asked, limits = map(_amounts, quota.groups())
        if any(asked[name] * pods > limits[name] for name in asked.keys() & limits.keys()):
            return "that is more than the whole quota: ask for less"
    return next((remedy for sign, remedy in _LASTING if re.search(sign, refusal)), None)


def may_pass(refusal: str) -> bool:
    signs = (
        r'(exceeded|unknown for) quota|failed calling webhook|serviceaccount "default" not found'
        f"|{_CONFLICT}|quota evaluation timed out|etcdserver: "
    )
    return bool(re.search(signs, refusal)) and not remedy_for(refusal)


def is_about_amounts(refusal: str) -> bool:
    return bool(re.search(f"quota|{_LIMIT_RANGE}", refusal))


def hint_for(output: str) -> str:
    # A warning about the pods comes with any answer, and is not why the Job was refused.
    errors = re.sub(r"(?m)^Warning: .*", "", output)
    hints = (hint for sign, hint in _HINTS if re.search(sign, errors, re.IGNORECASE))
    return remedy_for(errors) or next(hints, "check the flags and the profile's `backend` table")


def _amounts(text: str) -> dict[str, Fraction]:
    """As `limits.cpu=500m,limits.memory=2Gi`."""
    found = _AMOUNT.findall(text)
    return {name: Fraction(n) * _FACTORS[unit] for name, n, unit in found if unit in _FACTORS}
