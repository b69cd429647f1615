"""What `ssh_config` says of a host. paramiko's own reader knows no `Include`, so `ssh` is asked."""

from __future__ import annotations

import getpass
import os
import re
import shutil
import subprocess

from bundle_runner.errors import BundleError, quoted
from bundle_runner.frozen import frozen
from bundler.config.clusters import Address
from bundler.transport.processes import ssh_flags

_DEFAULT_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")


@frozen
class Settings:
    host: str
    port: int
    user: str
    key_files: tuple[str, ...]
    certificates: tuple[str, ...]
    only_listed_keys: bool
    known_hosts: tuple[str, ...]  # The first is where a new key is written.
    key_name: str  # As known_hosts spells this host.
    accepts_new_keys: bool
    jump: str | None
    proxy_command: str | None
    timeout: float
    agent_socket: str | None


def read_settings(address: Address) -> Settings:
    if address.ssh_config and not os.path.exists(address.ssh_config):
        raise BundleError(f"{address.ssh_config} does not exist", "fix the cluster's `ssh_config`")
    if address.key_file and not os.path.exists(address.key_file):
        raise BundleError(f"{address.key_file} does not exist", "fix the cluster's `key_file`")
    options = _ask_ssh(address) if shutil.which("ssh") else _ask_paramiko(address)

    def one(name: str, default: str = "") -> str:
        value = options.get(name, [default])[0]
        return "" if value == "none" else value

    host, port, login = one("hostname"), int(one("port", "22")), one("user", getpass.getuser())
    tokens = {"%": "%", "h": host, "p": str(port), "r": login, "n": address.host}
    tokens |= {"d": os.path.expanduser("~"), "u": getpass.getuser()}

    def expand(text: str) -> str:
        return os.path.expanduser(re.sub(r"%(.)", lambda m: tokens.get(m[1], m[0]), text))

    files = f"{one('userknownhostsfile', '~/.ssh/known_hosts')} {one('globalknownhostsfile')}"
    agent = one("identityagent", "SSH_AUTH_SOCK").strip('"')
    agent = os.environ.get(agent, "") if agent == "SSH_AUTH_SOCK" else agent
    return Settings(
        host=host,
        port=port,
        user=login,
        key_files=tuple(map(expand, options.get("identityfile", _DEFAULT_KEYS))),
        certificates=tuple(map(expand, options.get("certificatefile", ()))),
        only_listed_keys=one("identitiesonly") == "yes",
        # `ssh -G` joins them with spaces, which a path may also hold.
        known_hosts=tuple(map(expand, re.split(r" +(?=[/~])", files.strip()))),
        key_name=one("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}"),
        accepts_new_keys=one("stricthostkeychecking") in ("accept-new", "no", "false", "off"),
        jump=one("proxyjump") or None,
        proxy_command=expand(one("proxycommand")) or None,
        timeout=float(one("connecttimeout") or 20),
        agent_socket=expand(os.path.expandvars(agent)) if agent else None,
    )


def _ask_ssh(address: Address) -> dict[str, list[str]]:
    command = ["ssh", "-G", *ssh_flags(address), "--", address.host]
    reply = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if reply.returncode:
        raise BundleError(
            f"ssh cannot read its configuration{quoted(reply.stderr)}", "fix that line"
        )
    options: dict[str, list[str]] = {}
    for line in reply.stdout.splitlines():
        name, _, value = line.partition(" ")
        options.setdefault(name, []).append(value)
    return options


def _ask_paramiko(address: Address) -> dict[str, list[str]]:
    import paramiko

    path = address.ssh_config or os.path.expanduser("~/.ssh/config")
    config = paramiko.SSHConfig.from_path(path) if os.path.exists(path) else paramiko.SSHConfig()
    found: dict[str, object] = dict(config.lookup(address.host))
    found |= {
        name: value
        for name, value in (
            ("user", address.user),
            ("port", address.port),
            ("identityfile", address.key_file),
        )
        if value
    }
    return {k: v if isinstance(v, list) else [str(v)] for k, v in found.items()}
