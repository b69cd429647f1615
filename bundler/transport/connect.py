"""Chooses the way to a cluster, and keeps to one connection for each."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping

from bundler.config.clusters import LOCAL, Address, variable_prefix
from bundler.transport.agent import Agent
from bundler.transport.processes import LocalLink, OpenSshLink
from bundler.transport.seams import Link

# A connection closes when the last job or command that uses it has gone.
_OPEN: weakref.WeakValueDictionary[Address, Agent] = weakref.WeakValueDictionary()


def connect(
    address: Address, variables: Mapping[str, str], python: str | None, password: str | None = None
) -> Agent:
    """Nothing is contacted until the first request."""
    agent = _OPEN.get(address)
    if agent is None or (password and not agent.has_started):
        is_local = address.host == LOCAL
        link = LocalLink() if is_local else _remote_link(address, variables, password)
        agent = Agent(address.name, link, sys.executable if is_local else python, is_local)
        _OPEN[address] = agent
    return agent


def _remote_link(address: Address, variables: Mapping[str, str], password: str | None) -> Link:
    prefix = variable_prefix(address.name)
    if address.ssh == "openssh":
        return OpenSshLink(address)
    from bundler.transport.ssh.link import SshLink

    return SshLink(address, password or variables.get(f"{prefix}_PASSWORD"))
