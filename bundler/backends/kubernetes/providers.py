"""The commands with which each cloud's own tool makes and deletes a cluster."""

from __future__ import annotations

import re
from dataclasses import dataclass

from bundler.backends.kubernetes.pods import Object
from bundler.backends.kubernetes.settings import NewCluster

# Classes whose volumes several nodes can write to. A venv needs links, which SMB lacks.
SHARED_CLASSES = {"gcp": "standard-rwx", "azure": "bundle-azurefile-nfs"}
AZURE_CLASS: Object = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": SHARED_CLASSES["azure"]},
    "provisioner": "file.csi.azure.com",
    "parameters": {"protocol": "nfs", "skuName": "Premium_LRS"},
}


@dataclass(frozen=True)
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
