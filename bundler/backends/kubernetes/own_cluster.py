"""Makes and deletes the cluster of a profile that has `backend.create`."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import HostError, quoted
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.backends.base import Rental, tell
from bundler.backends.kubernetes.kubectl import LocalCommand, find_program, run_here
from bundler.backends.kubernetes.manifests import FILES_LABEL, JOB_LABEL
from bundler.backends.kubernetes.pods import Object, kubectl
from bundler.backends.kubernetes.settings import KubernetesSettings, NewCluster
from bundler.backends.rented import ask_consent
from bundler.config.files import state_folder
from bundler.config.units import counted
from bundler.transfer.fetch import copy_folder
from bundler.transport.base import Store

# Classes whose volumes several nodes can write to. A venv needs links, which SMB lacks.
SHARED_CLASSES = {"gcp": "standard-rwx", "azure": "bundle-azurefile-nfs"}
AZURE_CLASS: Object = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": SHARED_CLASSES["azure"]},
    "provisioner": "file.csi.azure.com",
    "parameters": {"protocol": "nfs", "skuName": "Premium_LRS"},
}
_ABSENT = regex(r"ResourceNotFound|No cluster found|code=404")


@frozen
class Commands:
    find: tuple[str, ...]
    create: tuple[str, ...]
    log_in: tuple[str, ...]  # Writes the kubeconfig.
    delete: tuple[str, ...]


def commands_for(
    new: NewCluster, name: str, kubeconfig: str, storage_class: str | None
) -> Commands:
    """They are to run with KUBECONFIG set, which keeps them out of the user's own file."""
    if new.provider == "aws":
        which = _flags(name=name, region=new.region)
        shape = _flags(nodes=new.node_count, node_type=new.node_type, version=new.version)
        login = _flags(cluster=name, region=new.region, kubeconfig=kubeconfig)
        return Commands(
            ("eksctl", "get", "cluster", *which),
            ("eksctl", "create", "cluster", *which, *shape, *new.arguments),
            ("eksctl", "utils", "write-kubeconfig", *login),
            ("eksctl", "delete", "cluster", *which, "--wait"),
        )
    if new.provider == "gcp":
        # Given a region, GKE would make that many nodes in each of three zones.
        zone = new.region if re.search(r"-[a-z]$", new.region) else f"{new.region}-b"
        tool = ("gcloud", "container", "clusters")
        which = (name, *_flags(zone=zone, project=new.project), "--quiet")
        shape = _flags(
            num_nodes=new.node_count,
            machine_type=new.node_type,
            cluster_version=new.version,
            addons="GcpFilestoreCsiDriver" if (storage_class or "").endswith("-rwx") else None,
        )
        return Commands(
            (*tool, "describe", *which),
            (*tool, "create", *which, *shape, *new.arguments),
            (*tool, "get-credentials", *which),
            (*tool, "delete", *which),
        )
    which = _flags(name=name, resource_group=new.resource_group)
    shape = _flags(
        location=new.region,
        node_count=new.node_count,
        node_vm_size=new.node_type,
        kubernetes_version=new.version,
    )
    return Commands(
        ("az", "aks", "show", *which),
        ("az", "aks", "create", *which, *shape, "--no-ssh-key", *new.arguments),
        ("az", "aks", "get-credentials", *which, f"--file={kubeconfig}", "--overwrite-existing"),
        ("az", "aks", "delete", *which, "--yes"),
    )


def _flags(**values: object) -> tuple[str, ...]:
    return tuple(f"--{key.replace('_', '-')}={value}" for key, value in values.items() if value)


def settings_for(settings: KubernetesSettings, job_id: str | None) -> dict[str, str]:
    """What the profile leaves open until its cluster has a name."""
    new = settings.create
    if new is None or not (new.keep or job_id):
        return {}
    owner = new.project or new.resource_group
    parts = (new.provider, owner, new.region, _name(new, job_id or ""))
    folder = state_folder("kubernetes") / re.sub(r"[^\w.-]", "_", "-".join(filter(None, parts)))
    chosen = {"kubeconfig": str(folder / "kubeconfig")}
    if not settings.storage_class and not settings.uses_node_disk:
        chosen["storage_class"] = SHARED_CLASSES[new.provider]
    if not new.keep:
        # Pods see the volume where its copy will lie here, so that every stored path stays true.
        chosen["mount"] = str(folder / "volume")
    return chosen


def is_gone(settings: KubernetesSettings) -> bool:
    """The job's own cluster has been given up, and what it left is on this machine."""
    is_made = settings.has_cluster_per_job and settings.kubeconfig
    return bool(is_made and _gone_mark(settings).exists())


class RentedCluster:
    def __init__(self, settings: KubernetesSettings, job_id: str, variables: Mapping[str, str]):
        assert settings.create
        assert settings.kubeconfig
        self._settings, self._new = settings, settings.create
        self._name, self._kubeconfig = _name(self._new, job_id), Path(settings.kubeconfig)
        self._variables = {**variables, "KUBECONFIG": settings.kubeconfig}
        self._commands = commands_for(
            self._new, self._name, settings.kubeconfig, settings.storage_class
        )

    def bring_up(self, rental: Rental) -> None:
        new = self._new
        for program in ("kubectl", self._commands.create[0]):
            find_program(program, self._variables)
        is_there = new.keep and self._exists()
        if not is_there:
            ask_consent(rental, self._terms())
            rental.say(f"making the cluster {self._name}, which takes 5 to 20 minutes")
        self._kubeconfig.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            if not is_there:
                self._run(LocalCommand(self._commands.create), f"{self._name} could not be made")
            self._run(LocalCommand(self._commands.log_in), f"{self._name} gave no credentials")
            self._apply_manifests()
        except BaseException:
            if not new.keep:  # Its name holds the job's id, so it can be nobody else's.
                self.delete()
            elif not is_there:
                tell(f"warning: {self._name} may exist, and cost money: {self._how_to_delete}")
            raise

    def copy_home(self, store: Store, folder: str) -> None:
        try:
            copy_folder(store, folder, Path(folder))
        except OSError as error:
            raise HostError(
                f"the job's files could not be copied here, so {self._name} stays up: {error}",
                f"free some space and ask again, or give them up: {self._how_to_delete}",
            ) from None

    def delete(self) -> None:
        """A failure is only a warning, so that the user still gets the result."""
        tell(f"note: deleting the cluster {self._name}")
        if self._kubeconfig.exists() and not self._settings.uses_node_disk:
            self._delete_volume()
        _gone_mark(self._settings).touch()
        try:
            reply = run_here(LocalCommand(self._commands.delete), self._variables)
        except BaseException:
            tell(f"warning: {self._name} may still cost money: {self._how_to_delete}")
            raise
        if reply.status and not _ABSENT.search(reply.output):
            tell(f"warning: {self._name} was not deleted, and may cost money{quoted(reply.output)}")
            tell(f"  hint: {self._how_to_delete}")
        else:
            self._kubeconfig.unlink(missing_ok=True)

    def _delete_volume(self) -> None:
        """The cloud's storage would outlive a cluster that went first."""
        claim = ("persistentvolumeclaim", self._settings.volume, "--ignore-not-found")
        found = self._kubectl("get", *claim, "--output=jsonpath={.spec.volumeName}")
        volume = run_here(found, self._variables)
        steps = [["delete", "jobs", f"--selector={label}"] for label in (JOB_LABEL, FILES_LABEL)]
        steps.append(["delete", *claim, "--wait=false"])
        replies = [volume, *(run_here(self._kubectl(*step), self._variables) for step in steps)]
        if volume.output and not volume.status:
            waiting = self._kubectl("wait", "--for=delete", f"pv/{volume.output}", "--timeout=10m")
            replies.append(run_here(waiting, self._variables))
        if failures := [reply.output for reply in replies if reply.status]:
            tell(f"warning: the volume of {self._name} may remain{quoted(failures[0], 1)}")
            tell("  hint: look for it in the provider's console")

    def _exists(self) -> bool:
        reply = run_here(LocalCommand(self._commands.find), self._variables)
        if reply.status and not _ABSENT.search(reply.output):
            message = f"could not tell whether {self._name} exists{quoted(reply.output)}"
            raise HostError(message, f"check that {self._commands.find[0]} is logged in")
        return not reply.status

    def _apply_manifests(self) -> None:
        objects: list[Object] = []
        if self._settings.namespace:
            metadata = {"name": self._settings.namespace}
            objects.append({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        if self._settings.storage_class == AZURE_CLASS["metadata"]["name"]:
            objects.append(AZURE_CLASS)
        for each in objects:
            command = replace(self._kubectl("apply", "--filename=-"), stdin=json.dumps(each))
            self._run(command, f"{self._name} could not be set up")
        for file in map(os.path.expanduser, self._new.manifests):
            # They may name namespaces of their own.
            command = kubectl(
                replace(self._settings, namespace=None), "apply", f"--filename={file}"
            )
            self._run(command, f"{file} could not be applied")

    def _terms(self) -> str:
        new, settings = self._new, self._settings
        nodes = counted(new.node_count, f"{new.node_type or 'default'} node")
        volume = "" if settings.uses_node_disk else f" and a {settings.storage_class} volume"
        until = "you delete it" if new.keep else "a bundle command here sees that the job has ended"
        return (
            f"{new.provider} will bill you for a cluster with {nodes}{volume} in {new.region}, "
            f"until {until} (by hand: {self._how_to_delete})."
        )

    @property
    def _how_to_delete(self) -> str:
        return shlex.join(self._commands.delete)

    def _kubectl(self, *words: str) -> LocalCommand:
        return kubectl(self._settings, *words)

    def _run(self, command: LocalCommand, failure: str) -> None:
        reply = run_here(command, self._variables)
        if reply.status:
            hint = f"check `backend.create`, your quota, and that {command.argv[0]} is logged in"
            raise HostError(f"{failure}{quoted(reply.output)}", hint)


def _name(new: NewCluster, job_id: str) -> str:
    return new.name if new.keep else f"{new.name}-{job_id}"


def _gone_mark(settings: KubernetesSettings) -> Path:
    return Path(settings.kubeconfig or "").with_name("GONE")
