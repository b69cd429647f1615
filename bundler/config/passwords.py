"""Gives `NAME_PASSWORD` only to the host that it was meant for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from bundler.config.clusters import Address, variable_prefix

# A password with one of these prefixes most likely belongs to that service, not to a login.
_SERVICES = re.compile(
    r"DB|DATABASE|SQL|MYSQL|MARIADB|POSTGRES(QL)?|PG|MONGO(DB)?|REDIS|NEO4J|ELASTIC|RABBITMQ|MINIO"
    r"|SMTP|E?MAIL|LDAP|PROXY|DOCKER|REGISTRY|GIT|PYPI|TWINE|JUPYTER|GRAFANA|API|APP|ADMIN|ROOT|USER"
)


def stored_password(address: Address, variables: Mapping[str, str]) -> str | None:
    """Returns None if the password may be for another host, unless `NAME_HOST` names this one."""
    prefix = variable_prefix(address.name)
    is_exported = f"{prefix}_PASSWORD" in os.environ
    # For a password from the shell, `NAME_HOST` must come from the shell too, not from `.env`.
    meant_for = (os.environ if is_exported else variables).get(f"{prefix}_HOST")
    is_projects = address.project_route == "changed" or (address.project_route and is_exported)
    if (is_projects or _SERVICES.fullmatch(prefix)) and meant_for != address.host:
        return None
    return variables.get(f"{prefix}_PASSWORD")
