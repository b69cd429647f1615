"""Gives `NAME_PASSWORD` only to the host that it was meant for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from bundler.config.clusters import Address, variable_prefix

# A password with one of these prefixes is most likely that service's, and no login's.
_SERVICES = re.compile(
    r"DB|DATABASE|SQL|MYSQL|MARIADB|POSTGRES(QL)?|PG|MONGO(DB)?|REDIS|NEO4J|ELASTIC|RABBITMQ|MINIO"
    r"|SMTP|E?MAIL|LDAP|PROXY|DOCKER|REGISTRY|GIT|PYPI|TWINE|JUPYTER|GRAFANA|API|APP|ADMIN|ROOT|USER"
)


def stored_password(address: Address, variables: Mapping[str, str]) -> str | None:
    """`NAME_HOST` says which host that is. It is needed where the profile alone does not tell."""
    prefix = variable_prefix(address.name)
    is_exported = f"{prefix}_PASSWORD" in os.environ
    # A project's `.env` cannot vouch for a password from outside the project.
    meant_for = (os.environ if is_exported else variables).get(f"{prefix}_HOST")
    is_projects = address.project_route == "changed" or (address.project_route and is_exported)
    if (is_projects or _SERVICES.fullmatch(prefix)) and meant_for != address.host:
        return None
    return variables.get(f"{prefix}_PASSWORD")
