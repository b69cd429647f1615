"""Machines in a cloud, which SkyPilot rents for one job each. SSH does the rest."""

from __future__ import annotations

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import yaml

from bundle_runner.errors import BundleError, HostError, quoted
from bundle_runner.frozen import frozen
from bundler.backends.base import Credentials, Rental, tell
from bundler.backends.rented import RentingBackend, ask_consent
from bundler.backends.skypilot.machine import RentedMachine
from bundler.backends.skypilot.request import (
    SkyPilotSettings,
    describe_terms,
    read_quote,
    render_task,
)
from bundler.backends.skypilot.scheduler import STATE_FOLDER, SkyPilot
from bundler.backends.skypilot.sky import Sky
from bundler.config.clusters import Address
from bundler.config.files import state_folder
from bundler.config.units import parse_time
from bundler.transport.agent import Agent
from bundler.transport.base import Command, Host, Pipe
from bundler.transport.connect import link_to

_AWAIT_NODES = f"""until [ "$(ls {STATE_FOLDER} 2>/dev/null | grep -c ^ready-)" = "$1" ]; do
  cat {STATE_FOLDER}/failed 2>/dev/null && exit 1; [ $SECONDS -lt "$2" ] || exit 2; sleep 0.2
done"""


@frozen
class _Rented:
    cluster: str  # As SkyPilot knows it.
    has_gpus: bool


class SkyPilotBackend(RentingBackend):
    scheduler_type = SkyPilot

    @property
    def settings(self) -> SkyPilotSettings:
        return self.read_settings(SkyPilotSettings)

    @property
    def scheduler(self) -> SkyPilot:
        rented = self.read_facts(_Rented)
        return SkyPilot(bool(rented and rented.has_gpus))

    def check(self) -> None:
        self.refuse_ssh_settings()
        read_key(self.settings.key_file)

    def connect(self, credentials: Credentials) -> Host:
        name, rented = self.address.name, self.read_facts(_Rented)
        if rented is None:
            return Agent(name, _NoMachine(name), None, is_local=False)
        link = link_to(self.address, {}, None)
        sky = Sky(rented.cluster, self.settings, credentials.variables)
        return RentedMachine(name, link, credentials.python, sky, _folder_of(rented.cluster))

    def provision(self, rental: Rental) -> Address:
        settings, asked, variables = self.settings, rental.resources, rental.credentials.variables
        sky, nodes = Sky(f"bundle-{rental.job_id}", settings, variables), asked.nodes or 1
        key_file, public_key = read_key(settings.key_file)
        folder = _folder_of(sky.name)
        task = folder / "task.yaml"
        try:
            task.write_text(yaml.safe_dump(render_task(settings, asked, public_key)))
            rental.say("asking SkyPilot for the price")
            quote = read_quote(sky.price(task), asked)
            ask_consent(rental, describe_terms(settings, quote, nodes))
        except BaseException:
            shutil.rmtree(folder)
            raise
        task.write_text(yaml.safe_dump(render_task(settings, asked, public_key, quote)))
        config = write_ssh_config(sky.name, folder, key_file, variables.get("HOME"))
        address = self.with_facts(_Rented(sky.name, quote.gpus != "-"))
        address = replace(address, host=sky.name, user=None, ssh_config=str(config))
        rental.say(f"starting {sky.name}, which takes some minutes")
        try:
            self._start(sky, task, address, rental)
        except BaseException:
            rental.say(f"deleting {sky.name}")
            sky.call_off()
            _delete(sky)
            shutil.rmtree(folder)
            raise
        return address

    def release(self, host: Host, job_id: str, folder: str | None) -> None:
        assert isinstance(host, RentedMachine)
        name = host.sky.name
        if folder:
            host.copy_and_release(folder)
        if self.settings.keep:
            tell(f"{name} is kept: `ssh {name}` logs in, and `sky down {name}` deletes it")
        else:
            _delete(host.sky)

    def _start(self, sky: Sky, task: Path, address: Address, rental: Rental) -> None:
        limit, nodes = self.settings.startup_timeout, rental.resources.nodes or 1
        deadline = time.monotonic() + parse_time(limit)
        try:
            sky.launch(task, deadline)
            if (state := sky.state(refresh=False)) != "UP":
                message = f"SkyPilot has launched {sky.name}, and has it as {state or 'gone'}"
                raise HostError(message, "ship it again")
            left = str(max(int(deadline - time.monotonic()), 1))
            reply = (
                SkyPilotBackend(address)
                .connect(rental.credentials)
                .run(Command(("bash", "-c", _AWAIT_NODES, "bundle", str(nodes), left)))
            )
            if reply.status == 2:
                raise TimeoutError(sky.keep_alive_log())
        except TimeoutError as late:
            raise HostError(
                f"{sky.name} did not start within {limit}{quoted(str(late))}",
                "raise startup_timeout, or choose another region or machine",
            ) from None
        if reply.status:
            raise HostError(
                f"the machines of {sky.name} could not be set up{quoted(reply.output)}",
                "several nodes share a folder by NFS, which needs apt and sudo; or use --nodes 1",
            )


class _NoMachine:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster

    def open(self, command: str) -> Pipe:
        raise BundleError(
            f"{self._cluster} has a machine only while a job runs there",
            "`sky check` tests your credentials, and `sky status` lists the machines",
        )

    def close(self) -> None:
        pass


def _folder_of(cluster: str) -> Path:
    folder = state_folder("machines") / cluster
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _delete(sky: Sky) -> None:
    """A failure here must hide neither the result nor the error that led to it."""
    try:
        sky.delete()
    except BundleError as error:
        tell(f"warning: {sky.name} may still cost money: {error.message}")
        tell(f"  hint: run `sky down {sky.name}`")


def read_key(key_file: str | None) -> tuple[Path | None, str]:
    """The user's own private key, and its public half as a line of `authorized_keys`."""
    if key_file is None:
        return None, ""
    from paramiko.pkey import PKey, PublicBlob

    file = Path(key_file).expanduser().absolute()
    beside = file.with_name(f"{file.name}.pub")
    try:
        if file.is_file() and beside.is_file():  # The private half may need a passphrase.
            public = PublicBlob.from_file(str(beside))
            key = PKey.from_type_string(public.key_type, public.key_blob)
        else:
            key = PKey.from_path(file)
    except Exception:  # paramiko and its parsers have no common error.
        raise BundleError(
            f"the profile's key_file, {file}, is not a readable key",
            f"name a private SSH key; one with a passphrase needs {beside.name} beside it",
        ) from None
    return file, f"{key.get_name()} {key.get_base64()}"


def write_ssh_config(name: str, folder: Path, key_file: Path | None, home: str | None) -> Path:
    """SkyPilot's own entry accepts any host key, every time. This keeps to the first one seen."""
    generated = os.path.join(home or Path.home(), ".sky/generated/ssh", name)
    paths = {"UserKnownHostsFile": folder / "known_hosts", "IdentityFile": key_file}
    lines = [f"Host {name}", f"HostKeyAlias {name}", "StrictHostKeyChecking accept-new"]
    lines += [f'{key} "{path}"'.replace("%", "%%") for key, path in paths.items() if path]
    (folder / "ssh_config").write_text("\n".join([*lines, f'Include "{generated}"', ""]))
    return folder / "ssh_config"
