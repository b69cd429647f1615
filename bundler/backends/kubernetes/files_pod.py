"""Finds or starts the small pod through which files reach the volume."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping

from bundle_runner.errors import BundleError, HostError, quoted
from bundle_runner.formats.rundir import Failure
from bundler.backends.base import tell
from bundler.backends.kubernetes.kubectl import LocalCommand, Run, run_here
from bundler.backends.kubernetes.pods import (
    Object,
    kubectl,
    last_seen,
    objects_in,
    phase_of,
    pod_report,
    warnings_of,
)
from bundler.backends.kubernetes.refusals import hint_for, is_about_amounts, may_pass
from bundler.backends.kubernetes.scheduler import SILENCE
from bundler.backends.kubernetes.settings import PodSettings
from bundler.backends.scheduler import Report
from bundler.config.clusters import Address
from bundler.config.units import parse_time
from bundler.transport.base import Reply, Unreachable

_USUAL_SECONDS = 5
_SIZE_HINT = "no flag sizes this pod: ask the administrator to allow it, or name another namespace"


class PodFinder(ABC):
    """A back end says how its files pods are listed, started and removed."""

    def __init__(self, cluster: str, settings: PodSettings) -> None:
        self.cluster, self.settings = cluster, settings

    @abstractmethod
    def candidates(self, run: Run) -> list[Object]:
        """The files pods that there are, in whatever state."""

    @abstractmethod
    def start(self, run: Run) -> str:
        """Returns the name of what makes the new pod."""

    @abstractmethod
    def discard(self, pod_or_maker: str, run: Run) -> None: ...

    def kubectl(self, *words: str) -> LocalCommand:
        return kubectl(self.settings, *words)

    def get(self, run: Run, *words: str) -> list[Object]:
        return objects_in(self.checked(run(self.kubectl("get", *words, "--output=json"))))

    def checked(self, reply: Reply) -> str:
        if reply.status and SILENCE.search(reply.output):
            message = f"kubectl cannot reach {self.cluster}{quoted(reply.output, 1)}"
            raise Unreachable(message, "check the network, and the profile's `context`")
        if reply.status:
            message = f"kubectl failed on {self.cluster}{quoted(reply.output, 3)}"
            raise HostError(message, hint_for(reply.output))
        return reply.output

    def files_pod(self, run: Run) -> str:
        begun, limit = time.monotonic(), parse_time(self.settings.start_within)
        maker, told, pause = "", "", 0.2
        while True:
            pods = [pod for pod in self.candidates(run) if _is_usable(pod, maker)]
            for pod in pods:
                if pod_report(pod).state == "running":
                    return str(pod["metadata"]["name"])
            if not pods and not maker:
                maker = self.start(run)
            waited = time.monotonic() - begun
            is_slow = waited > min(_USUAL_SECONDS, limit)
            report = _progress(pods, maker, warnings_of(self.settings, run) if is_slow else [])
            if report.state != "pending" or waited > limit:
                self.discard(pods[-1]["metadata"]["name"] if pods else maker, run)
                raise self._not_started(report)
            if is_slow and told != (told := report.detail):
                tell(f"note: waiting for the pod that moves files to {self.cluster}: {told}")
            time.sleep(pause := min(pause * 1.5, 5))

    def pod_of(self, host_name: str, run: Run) -> str:
        for pod in self.get(run, "pods", "--field-selector=status.phase=Running"):
            if host_name in (pod["metadata"]["name"], pod["spec"].get("hostname")):
                return str(pod["metadata"]["name"])
        raise HostError(f"no pod {host_name} runs on {self.cluster}", "check that the job does")

    def _not_started(self, report: Report) -> HostError:
        failure = report.failure
        why = failure.message if failure else report.detail or "it ended at once"
        hint = "check the profile's `backend` table"
        if report.state == "pending":
            hint += ", or allow more with `start_within`"
        message = f"the pod that moves files to {self.cluster} did not start: {why}"
        return HostError(message, (failure and failure.hint) or hint)


def _progress(pods: list[Object], maker: str, events: list[Object]) -> Report:
    if pods:
        return pod_report(pods[-1], events)
    for event in sorted(events, key=last_seen, reverse=True):
        if (event["involvedObject"].get("name"), event.get("reason")) == (maker, "FailedCreate"):
            return _refused(event["message"])
    return Report("pending", "it has not been made yet")


def _refused(said: str) -> Report:
    if may_pass(said):  # The Job controller tries again.
        return Report("pending", said)
    hint = _SIZE_HINT if is_about_amounts(said) else hint_for(said)
    return Report("failed", failure=Failure("environment", said, hint=hint))


def _is_usable(pod: Object, maker: str) -> bool:
    """One that has ended counts only if we started it, since it then says what is wrong."""
    if maker and pod["metadata"]["name"].startswith(maker):
        return True
    is_live = phase_of(pod) in ("Pending", "Running")
    return is_live and "deletionTimestamp" not in pod["metadata"]


def with_context(address: Address, settings: PodSettings, variables: Mapping[str, str]) -> Address:
    """A job must still be found after the user has switched to another context or namespace."""
    fields = '--output=jsonpath={.current-context}{"\\n"}{.contexts[0].context.namespace}'
    asking = kubectl(settings, "config", "view", "--minify", fields)
    reply = run_here(asking, variables)
    if not reply.status:
        context, _, namespace = reply.output.partition("\n")
        namespace = settings.namespace or namespace or "default"
        return address.with_settings({"context": context, "namespace": namespace})
    # In a pod, kubectl needs no configuration.
    if "KUBERNETES_SERVICE_HOST" in variables and not (settings.context or settings.kubeconfig):
        return address
    raise BundleError(
        f"kubectl knows of no cluster for {address.name}{quoted(reply.output, 1)}",
        "set `context` or `kubeconfig` in the profile's `backend` table",
    )
