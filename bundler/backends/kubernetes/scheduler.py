"""Kubernetes, through kubectl on this machine. Each submission is one indexed Job."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from bundle_runner.errors import HostError, quoted
from bundle_runner.lazy import regex
from bundler.backends.kubernetes import pods
from bundler.backends.kubernetes.kubectl import ENTER, LocalCommand
from bundler.backends.kubernetes.manifests import job_manifest
from bundler.backends.kubernetes.pods import Object
from bundler.backends.kubernetes.refusals import hint_for
from bundler.backends.kubernetes.settings import KubernetesSettings
from bundler.backends.scheduler import (
    Capabilities,
    Plan,
    Scheduler,
    SchedulerJobId,
    Task,
    Unanswered,
)
from bundler.transport.base import Command, Reply

SILENCE = regex(
    # kubectl says "Unable to connect" of a failed login too, and a refusal may quote any word.
    r"\A(?!.*(getting credentials|x509: |\(Forbidden\)|is invalid|denied the request))"
    r".*(Unable to connect|connection (to .* was )?refused|timeout|timed out|deadline exceeded"
    r"|no such host|ServiceUnavailable|TooManyRequests|unreachable"
    r'|(creating "STDIN": Post|openapi: Get) "http)',  # How `create` words a broken connection.
    re.IGNORECASE | re.DOTALL,
)


class Kubernetes(Scheduler):
    capabilities = Capabilities(
        title="Kubernetes",
        refuses=frozenset({"partition", "account", "modules", "options"}),
        advisory=frozenset(),
        enforces_time=False,  # A Job's own deadline would count the time in the queue.
        has_runner_queue=False,
        variables=pods.VARIABLES,
        tested_against="Its real API server, Job controller and scheduler (1.34), with a stand-in "
        "kubelet; stand-ins for eksctl, gcloud and az",
        prepares=False,  # Only the job's own pod is sure to have the job's image.
        applies_image=True,
        after_caveat="Kubernetes cannot start one job after another by itself: this one starts "
        "when a bundle command that follows it, or asks about it, sees that its turn has come",
    )

    def __init__(self, settings: KubernetesSettings | None = None) -> None:
        self.settings = settings or KubernetesSettings()
        if self.settings.has_cluster_per_job:
            self.capabilities = replace(
                self.capabilities,
                title="Kubernetes with a new cluster for each job",
                refuses=self.capabilities.refuses | {"after", "executor", "sweep"},
                is_rented=True,
            )

    def plan(self, task: Task) -> Plan:
        import yaml

        pods.check_on_volume(task, self.settings)
        manifest = job_manifest(task, self.settings)
        shown = ["This Job starts it:", *yaml.safe_dump(manifest, sort_keys=False).splitlines()]
        return Plan(
            pods.pod_script(task, task.elements, shown), Command(self.create(manifest).argv)
        )

    def create(self, manifest: Object) -> LocalCommand:
        command = pods.kubectl(self.settings, "create", "--filename=-", "--output=name")
        return replace(command, stdin=json.dumps(manifest))

    def submitted(self, reply: Reply) -> str:
        if reply.status == 0 and (names := re.findall(r"^job\.batch/(\S+)", reply.output, re.M)):
            return str(names[0])
        if SILENCE.search(reply.output):
            message = f"Kubernetes did not answer{quoted(reply.output)}"
            raise Unanswered(message, "check the network, and try again")
        message = f"Kubernetes rejected the job{quoted(reply.output)}"
        raise HostError(message, hint_for(reply.output))

    def deletion(self, name: str) -> LocalCommand:
        # The Job stays until its pods have gone, so that it never seems over while they run.
        flags = ("--cascade=foreground", "--wait=false", "--ignore-not-found")
        return pods.kubectl(self.settings, "delete", "job", name, *flags)

    def enter(self, ticket: SchedulerJobId, node: str) -> Sequence[str]:
        return (ENTER, node)
