"""The way to the Hub: its client, who is asking, how often, and what its errors mean."""

from __future__ import annotations

import importlib.metadata
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from packaging.version import Version

from bundle_runner.errors import BundleError, HostError, quoted
from bundler.transport.base import ConnectionLost, Unreachable

if TYPE_CHECKING:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

_OLDEST_CLIENT = Version("2.8")
_BURST, _PER_SECOND = 100, 2.0  # The Hub limits how many requests an account may make.
_LOG_IN = "run `hf auth login`, or set HF_TOKEN in the environment or in .env"


class Refused(HostError):
    def __init__(self, message: str, hint: str | None = None, status: int = 0) -> None:
        super().__init__(message, hint)
        self.status = status


class Hub:
    def __init__(self, namespace: str | None, variables: Mapping[str, str]) -> None:
        self._namespace, self._variables = namespace, variables
        self._lock, self._free_at = threading.Lock(), float("-inf")
        self.has_answered = False

    @cached_property
    def namespace(self) -> str:
        if self._namespace:
            return self._namespace
        with self.asking() as api:
            return str(api.whoami()["name"])

    @contextmanager
    def asking(self, is_paced: bool = True) -> Iterator[HfApi]:
        api = self._api
        from httpx2 import TransportError
        from huggingface_hub.errors import BucketBatchError, HfHubHTTPError

        if is_paced:
            self._pace()
        try:
            yield api
        except BucketBatchError as error:  # Its status may be 200.
            message = f"the bucket refused some of the changes{quoted(str(error))}"
            raise HostError(message, "try again, and check your storage quota") from None
        except HfHubHTTPError as error:
            # A download is redirected to a signed link, with which anyone could read the file.
            said = re.sub(r"(https?://[^\s?]+)\?[^\s']+", r"\1", error.server_message or str(error))
            status = error.response.status_code
            message = f"Hugging Face answered {status}{quoted(said)}"
            if status in (408, 429) or status >= 500:
                raise ConnectionLost(message, "try again in a while") from None
            raise Refused(message, _hint_for(error), status) from None
        except (TransportError, ConnectionError, TimeoutError) as error:
            kind = ConnectionLost if self.has_answered else Unreachable
            hint = "check the network, HF_ENDPOINT and HF_HUB_OFFLINE"
            raise kind(f"cannot reach {api.endpoint}: {error}", hint) from None
        self.has_answered = True

    @cached_property
    def _api(self) -> HfApi:
        installed = Version("0")
        with suppress(importlib.metadata.PackageNotFoundError):
            installed = Version(importlib.metadata.version("huggingface-hub"))
        if installed < _OLDEST_CLIENT:
            raise BundleError(
                f"Hugging Face Jobs need huggingface_hub {_OLDEST_CLIENT} or later",
                "pip install 'function-bundler[huggingface]'",
            )
        import huggingface_hub

        token = self._variables.get("HF_TOKEN", "").strip() or huggingface_hub.get_token()
        if not token:
            raise BundleError("there is no token for Hugging Face", _LOG_IN)
        if not (token.isascii() and token.isprintable()):  # The client's error would quote it.
            raise BundleError("HF_TOKEN holds characters that no token has", _LOG_IN)
        endpoint = self._variables.get("HF_ENDPOINT", "").rstrip("/") or None
        return huggingface_hub.HfApi(endpoint, token)

    def _pace(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST / _PER_SECOND) + 1 / _PER_SECOND
            pause = self._free_at - now
        time.sleep(max(pause, 0))


def _hint_for(error: HfHubHTTPError) -> str:
    from huggingface_hub.errors import EgressLimitError

    status = error.response.status_code
    if isinstance(error, EgressLimitError):
        return "the account has used up its allowance for downloads; the files stay in the bucket"
    if status == 403 and re.search(r"storage (limit|patterns)", error.server_message or ""):
        return "the account's storage is used up: `bundle gc --runs` frees some"
    if status == 401:
        return f"the token is wrong or has expired: {_LOG_IN}"
    if status == 402:
        return "Jobs need credit: add some under Billing in the account's settings"
    return "check `namespace`, and that the token may manage Jobs and write to buckets there"
