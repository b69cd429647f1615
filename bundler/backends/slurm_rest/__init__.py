"""Slurm through slurmrestd, which moves no files: SSH, a shared folder or a helper job does."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping

from bundle_runner.errors import BundleError
from bundler.backends import registry
from bundler.backends.base import Backend, Credentials, Rental
from bundler.backends.slurm_rest.api import Api
from bundler.backends.slurm_rest.hosts import HelperLink, RestHost, SharedFolderHost
from bundler.backends.slurm_rest.queue import RestQueue, SlurmRest
from bundler.backends.slurm_rest.settings import SlurmRestSettings, check_url
from bundler.config.clusters import LOCAL, Address
from bundler.transport.base import Host, Span
from bundler.transport.connect import link_to

_PATHS = {"token_file", "ca_file", "client_certificate", "client_key", "mounted_at"}


class SlurmRestBackend(Backend):
    scheduler_type = SlurmRest

    @property
    def scheduler(self) -> SlurmRest:
        settings = self._settings()
        has_shell = settings.way_for(self.address) != "shared"
        return SlurmRest(settings.version, prepares=has_shell)

    def check(self) -> None:
        self._settings().way_for(self.address)

    def connect(self, credentials: Credentials) -> Host:
        self.check()
        if (pinned := self._pinned(credentials.variables)) != self.address:
            return registry.connect(pinned, credentials)
        address, settings = self.address, self._settings()
        api, way = Api(settings, credentials.variables), settings.way_for(address)
        if way == "shared":
            folder = settings.shared_folder or ""
            return SharedFolderHost(api, address.name, folder, settings.mounted_at)
        if way == "callback":
            helper = HelperLink(api, settings, credentials.python)
            return RestHost(api, address.name, helper, credentials.python, is_local=False)
        link = link_to(address, credentials.variables, credentials.password)
        is_local = address.host == LOCAL
        python = sys.executable if is_local else credentials.python
        return RestHost(api, address.name, link, python, is_local)

    def queue(self, host: Host) -> RestQueue:
        assert isinstance(host, RestHost)
        return RestQueue(host, self._settings().max_array_size)

    def provision(self, rental: Rental) -> Address:
        return self._pinned(rental.credentials.variables)

    def recover(self, host: Host, receipt: str, marker: str) -> str | None:
        [stored] = host.read([Span(receipt)])
        if stored and (reply := json.loads(stored))["status"] == 0:
            return str(reply["output"])
        return self.find_marked(host, marker)

    def _settings(self) -> SlurmRestSettings:
        # The table is stored with each job.
        if keys := self.address.settings.keys() & {"token", "jwt"}:
            message = f"clusters.{self.address.name}.backend.{min(keys)} holds a secret"
            raise BundleError(message, "name a file with token_file, or set SLURM_JWT in .env")
        return self.read_settings(SlurmRestSettings)

    def _pinned(self, variables: Mapping[str, str]) -> Address:
        """Free of the environment and the folder, so a later `cancel` reaches the same cluster."""
        table, name = self.address.settings, self.address.name
        if "url" not in table:
            if not variables.get("SLURM_URL"):
                hint = f"set SLURM_URL, or `url` under [clusters.{name}.backend]"
                raise BundleError(f"the address of {name}'s slurmrestd is not set", hint)
            check_url(variables["SLURM_URL"], "SLURM_URL")
            table["url"] = variables["SLURM_URL"]
        if "user" not in table and variables.get("SLURM_USER"):
            table["user"] = variables["SLURM_USER"]
        for key in table.keys() & _PATHS:
            table[key] = os.path.abspath(os.path.expanduser(table[key]))
        return self.address.with_settings(table)
