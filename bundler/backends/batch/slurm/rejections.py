"""Why sbatch turned a job down.

Every limit ends in the same sentence about "accounting/QOS policy", so its code must be read first.
"""

from __future__ import annotations

import re

from bundle_runner.errors import HostError, quoted
from bundler.backends.scheduler import QueueFull, Unanswered

_SILENCE = (
    "socket timed out|zero bytes were|contact slurm controller|temporarily unable|standby mode"
    r"|connection (reset|refused|timed out)|broken pipe|communication \w+ failure|missing socket"
)
_SUBMIT_LIMIT = r"(max|grp)submit"
_LIMITS = "`sacctmgr show qos` and `sacctmgr show assoc user=$USER` list the limits"
_HINTS = {
    r"command not found": "Slurm is not on the login shell's PATH there: check `host` and `scheduler`",  # noqa: E501
    r"configuration source|configuration file|resolve_ctls|dns srv": "sbatch finds no slurm.conf there: set SLURM_CONF or load Slurm's module in your login shell, or check `host`",  # noqa: E501
    r"dos line": "a --setenv value or a setup line holds a carriage return: remove it",
    r"(qos|assoc)\w*wall|time limit is invalid": f"give a shorter --time, or another --qos; {_LIMITS}",  # noqa: E501
    r"(qos|assoc)\w*(minutes|mins)": "the account has too little time left: ask for less, or give another with --account",  # noqa: E501
    r"(qos|assoc)min": f"ask for more of what that code names, or give another --qos; {_LIMITS}",
    r"(qos|assoc)(max|grp)|accounting/qos policy": f"ask for less, or give another --qos; {_LIMITS}",  # noqa: E501
    r"invalid qos|qos not permitted": "give one of yours with --qos; `sacctmgr show assoc user=$USER format=account,qos` lists them",  # noqa: E501
    r"\baccount\b": "give one of your accounts with --account; `sacctmgr show user -s` lists them",
    r"invalid feature": "check --constraint; `sinfo -o '%P %f'` lists the features",
    r"dependency problem": "a job that it waits for is unknown to Slurm: ship it again",
    r"reservation": "check the reservation's name and times with `scontrol show reservation`",
    r"unrecognized option|option .* (requires|is ambiguous)|invalid --": "check each --option against `man sbatch`",  # noqa: E501
    r"\bgres\b|\bgpus?\b": "name a type, as --gpus a100:1 (`sinfo -o '%P %G'` lists them), or set the profile's `gpu_request`",  # noqa: E501
    r"mem-per-cpu|--mem\b": "set the profile's `mem_request` to the form that the site wants",
    r"partition": "give another with --partition; `sinfo -s` lists them",
    r"not available|can not be satisfied|than permitted|count specification": "ask for less; `sinfo -o '%P %D %c %m %G %l'` shows what each partition has",  # noqa: E501
}
_OTHERWISE = "the lines above are the site's own; --dry-run shows what sbatch is given"


def rejection(output: str, what: str) -> HostError:
    # A banner may speak of accounts or partitions too.
    errors = re.findall(r"(?m)^.*(?:sbatch|error|failure).*$", output)
    said = "\n".join(errors or [output]).lower()
    if re.search(_SILENCE, said):
        message = f"Slurm did not answer{quoted(output)}"
        return Unanswered(message, "its controller is down or busy: try again later")
    message = f"Slurm rejected {what}{quoted(output)}"
    if re.search(_SUBMIT_LIMIT, said):
        hint = "the limit on queued jobs is reached: wait for some to end, or use another --qos"
        return QueueFull(message, f"{hint} or --account")
    hints = (hint for sign, hint in _HINTS.items() if re.search(sign, said))
    return HostError(message, next(hints, _OTHERWISE))
