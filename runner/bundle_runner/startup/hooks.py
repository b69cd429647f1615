"""Importing this prepares a Python for `status --stack`, for downloads and for trackers.

Every Python of a job pays for that, so it imports next to nothing.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys
from _functools import partial  # type: ignore[import-not-found]

from bundle_runner.calls.import_hook import after_import
from bundle_runner.startup import DOWNLOADS_VARIABLE, STACK_FILE, STACK_SIGNALS

_DOWNLOADERS = {
    "hub": "huggingface_hub",
    "torch": "torch.hub",
    "nltk": "nltk.downloader",
    "tiktoken": "tiktoken.load",
    "sklearn": "sklearn.datasets",
    "keras": "keras.src.utils.file_utils",
}


def _offer_stack() -> None:
    path = f"{STACK_FILE}{os.urandom(6).hex()}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    os.unlink(path)
    _signal.signal(STACK_SIGNALS[0], lambda *_: faulthandler.dump_traceback(descriptor))
    _signal.siginterrupt(STACK_SIGNALS[0], False)
    faulthandler.register(STACK_SIGNALS[1], descriptor)


def _act_on_downloader(library: str, settings: str) -> None:
    from bundle_runner.downloads.hooks import act_on

    act_on(library, settings)


def _act_on_wandb() -> None:
    from bundle_runner.calls.trackers import keep_wandb_working

    keep_wandb_working()


def _start() -> None:
    if sys.platform == "linux":
        try:  # noqa: SIM105
            _offer_stack()
        except (OSError, ValueError, RuntimeError):  # This is a subinterpreter, or a sandbox.
            pass
    settings = os.environ.get(DOWNLOADS_VARIABLE, "")
    for library, module in _DOWNLOADERS.items():
        if f'"{library}"' in settings:
            after_import(module, partial(_act_on_downloader, library, settings))
    after_import("wandb", _act_on_wandb)


_start()
