"""Talks to slurmrestd: finds its version, sends requests, and names what went wrong."""

from __future__ import annotations

import base64
import json
import logging
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import cached_property
from http.client import HTTPException
from pathlib import Path

from bundle_runner.errors import BundleError, HostError, quoted
from bundle_runner.frozen import frozen
from bundle_runner.scripts.agent import UNANSWERED
from bundler.backends.scheduler import Report, SchedulerJobId, marker_of
from bundler.backends.slurm_rest.payloads import NEWEST, OLDEST, Description, Dialect, payload
from bundler.backends.slurm_rest.replies import Answer, Document, id_of, key_of, report_of
from bundler.backends.slurm_rest.settings import SlurmRestSettings
from bundler.transport.base import Reply, Unreachable

_SECONDS = 60
_GATEWAY_FAILURES = (502, 504)
_MOST_SINGLE_QUESTIONS = 20  # Beyond that, one list of everybody's jobs costs less.

log = logging.getLogger(__name__)
VARIABLES = ("SLURM_TOKEN", "SLURM_JWT")
HOW_TO_GET = "`scontrol token lifespan=SECONDS` on the cluster makes one"


class CutShort(HostError):
    """The request went out, so it may have been carried out."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """The token would go along, to wherever that is."""


class Api:
    def __init__(self, settings: SlurmRestSettings, variables: Mapping[str, str]) -> None:
        self.url = (settings.url or "").rstrip("/")
        self._settings, self._variables = settings, variables
        self._dialect: Dialect | None = None

    def dialect(self) -> Dialect:
        """The first call also tries the token."""
        self._dialect = self._dialect or self._discover()
        return self._dialect

    def submit(self, job: Description) -> Reply:
        dialect = self.dialect()
        try:
            answer = self._request("POST", dialect.version, "job/submit", payload(job, dialect))
        except CutShort as cut:
            return Reply(UNANSWERED, cut.message)
        if not answer.job_id:
            status = UNANSWERED if answer.status in _GATEWAY_FAILURES else 1
            return Reply(status, answer.errors or "its reply names no job")
        for line in f"{answer.errors}\n{answer.warnings}".strip().splitlines():
            log.warning("warning: slurmrestd queued job %d, and says: %s", answer.job_id, line)
        return Reply(0, str(answer.job_id))

    def reports(self, tickets: Sequence[SchedulerJobId]) -> dict[str, Report]:
        """It never raises: a job can be followed by its files alone."""
        # A helper has no job of ours, and no marker.
        ids = {str(int(each.id)): each.job and marker_of(each.job, "") for each in tickets}
        paths = ["jobs"] if len(ids) > _MOST_SINGLE_QUESTIONS else [f"job/{id}" for id in ids]
        try:
            jobs = [job for path in paths for job in self.jobs("GET", path)]
        except BundleError as error:
            return dict.fromkeys(ids, Report("unknown", " ".join(_explained(error).split())))
        asked = (job for job in jobs if id_of(job) in ids)
        ours = (job for job in asked if (job.get("comment") or "").startswith(ids[id_of(job)]))
        return {key_of(job): report_of(job) for job in ours}

    def cancel(self, id: str) -> str | None:
        """Returns None on success, and otherwise why not."""
        try:
            self.jobs("DELETE", f"job/{int(id)}")
        except BundleError as error:
            return _explained(error)
        return None

    def jobs(self, method: str, path: str) -> list[Document]:
        """Those in the answer to a request. A job that has ended or is forgotten is no error."""
        answer = self._request(method, self.dialect().version, path)
        if answer.errors and not answer.is_about_a_past_job:
            raise HostError(f"slurmrestd says: {answer.errors}")
        return answer.document.get("jobs") or []

    def _discover(self) -> Dialect:
        # The list of its paths runs to megabytes, and some sites turn it off.
        chosen = self._settings.version
        for version in [chosen] if chosen else range(NEWEST, OLDEST - 1, -1):
            answer = self._request("GET", version, "ping")
            if answer.status == 404:
                continue
            if "pings" in answer.document and not answer.errors:
                self._request("GET", version, "licenses")  # A later release pings for anybody.
                return Dialect(version, answer.release or Dialect.release)
            # Before 23.02, a token that the controller rejects looks just like its being down.
            hint = f"check `url`, and that the token is this user's and cluster's; {HOW_TO_GET}"
            raise HostError(f"{self.url} did not get through to Slurm{quoted(answer.errors)}", hint)
        if chosen:
            hint = "leave api_version out to have it found, or check `url`"
            raise HostError(f"{self.url} does not serve v0.0.{chosen}", hint)
        message = f"{self.url} serves no version from v0.0.{OLDEST} to v0.0.{NEWEST}"
        raise HostError(message, "check `url`, which ends before /slurm; or set api_version")

    def _request(self, method: str, version: int, path: str, body: object = None) -> Answer:
        token = find_token(self._settings.token_file, self._variables)
        headers = {"X-SLURM-USER-NAME": self._user(token), "X-SLURM-USER-TOKEN": token.text}
        headers |= {"Accept": "application/json", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body, ensure_ascii=False).encode()
        url = f"{self.url}/slurm/v0.0.{version}/{path}"
        status, text = self._exchange(urllib.request.Request(url, data, headers, method=method))
        answer = Answer.of(status, text.replace(token.text, "[token]"))  # A proxy may echo it.
        if answer.errors and not (answer.job_id or answer.is_about_a_past_job or status == 404):
            token.check_age()
            if answer.is_refused_login:
                message = f"{self.url} refused the token in {token.origin}{quoted(answer.errors)}"
                raise HostError(message, f"check that it is {self._user(token)}'s; {HOW_TO_GET}")
        return answer

    def _exchange(self, request: urllib.request.Request) -> tuple[int, str]:
        opener = self._opener
        try:
            try:
                response = opener.open(request, timeout=_SECONDS)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                return response.status, response.read().decode(errors="replace")
        except urllib.error.URLError as error:
            raise self._unreachable(error.reason) from None
        except (OSError, HTTPException) as error:
            if isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason):
                raise self._unreachable(error) from None  # TLS 1.3 turns a client down this late.
            hint = "check `url` and client_certificate, or try again"
            raise CutShort(f"{self.url} did not answer: {error}", hint) from None

    def _unreachable(self, reason: object) -> HostError:
        if isinstance(reason, ssl.SSLCertVerificationError):
            message = f"the certificate of {self.url} is not trusted: {reason.verify_message}"
            return HostError(message, "give the site's authority as ca_file, and check `url`")
        if isinstance(reason, ssl.SSLError):
            hint = "check that it speaks https, and whether it wants a client_certificate"
            return HostError(f"TLS with {self.url} failed: {reason.reason or reason}", hint)
        # A server that turns a client down may hang up before its TLS alert has been read.
        is_hung_up = isinstance(reason, (ConnectionResetError, BrokenPipeError))
        other = "client_certificate" if is_hung_up and self.url.startswith("https") else "any VPN"
        return Unreachable(f"cannot reach {self.url}: {reason}", f"check `url`, and {other}")

    def _user(self, token: Token) -> str:
        user = self._settings.user or token.user
        if not user or not user.isascii() or not user.isprintable():
            hint = "set SLURM_USER, or `user` under the cluster's `backend`"
            raise BundleError("there is no usable user name for slurmrestd", hint)
        return user

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        settings = self._settings
        authority, certificate, key = (
            settings.ca_file,
            settings.client_certificate,
            settings.client_key,
        )
        try:
            context = ssl.create_default_context(cafile=authority)
            if certificate:
                context.load_cert_chain(certificate, key)
        except OSError as error:
            names = ", ".join(filter(None, (authority, certificate, key)))
            message = f"the TLS files ({names}) cannot be loaded: {error.strerror}"
            raise BundleError(message, "each must exist, and be in PEM form") from None
        if not settings.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        secure = urllib.request.HTTPSHandler(context=context)
        return urllib.request.build_opener(secure, _NoRedirects)


def _explained(error: BundleError) -> str:
    return f"{error.message}; {error.hint}" if error.hint else error.message


@frozen
class Token:
    text: str = field(repr=False)
    origin: str

    @property
    def user(self) -> str | None:
        name = self._claim("sun") or self._claim("username")
        return name if isinstance(name, str) else None

    def check_age(self) -> None:
        """Asked only once a request has failed, since this machine's clock may be wrong."""
        expires = self._claim("exp")
        if isinstance(expires, (int, float)) and 0 <= expires <= time.time():
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(expires))
            message = f"the token in {self.origin} expired at {when}"
            raise HostError(message, f"put a new one there; {HOW_TO_GET}")

    def _claim(self, name: str) -> object:
        try:
            return json.loads(base64.urlsafe_b64decode(self.text.split(".")[1] + "==")).get(name)
        except (ValueError, IndexError, AttributeError):  # A proxy's tokens need not be JWTs.
            return None


def find_token(file: str | None, variables: Mapping[str, str]) -> Token:
    """The file is read each time, so that a long wait can outlast a token."""
    if file:
        try:
            origin, text = file, Path(file).read_text(errors="replace")
        except OSError as error:
            message = f"token_file {file} cannot be read: {error.strerror}"
            raise BundleError(message, f"put a token there; {HOW_TO_GET}") from None
    else:
        origin = next((name for name in VARIABLES if variables.get(name)), "")
        if not origin:
            hint = f"set SLURM_JWT in the environment or in .env; {HOW_TO_GET}"
            raise BundleError("there is no token for slurmrestd", hint)
        text = variables[origin]
    text = text.strip().removeprefix("SLURM_JWT=")  # As scontrol prints it.
    if not re.fullmatch(r"[!-~]+", text):  # The HTTP library would quote it in its complaint.
        raise BundleError(f"{origin} does not hold just a token", HOW_TO_GET)
    return Token(text, origin)
