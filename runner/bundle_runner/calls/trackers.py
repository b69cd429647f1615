"""Has W&B run offline on a node with no network, in a folder that `wandb sync` can upload."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_SERVER = "https://api.wandb.ai"
_NOT_ONLINE = ("offline", "dryrun", "disabled")


def keep_wandb_working() -> None:
    wandb: Any = sys.modules["wandb"]
    if not hasattr(wandb, "sdk"):  # A folder of earlier runs has that name too.
        return
    init, login = wandb.init, wandb.login

    @functools.wraps(init)
    def start(*args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("settings") or {}
        if not isinstance(given, dict):
            given = {name: getattr(given, name) for name in getattr(given, "model_fields_set", ())}
        if _goes_offline(kwargs.get("mode") or given.get("mode"), given.get("base_url")):
            kwargs["mode"] = "offline"
        run = init(*args, **kwargs)
        if run.offline:
            os.environ.setdefault("WANDB_DATA_DIR", run.settings.sync_dir)
        return run

    @functools.wraps(login)
    def log_in(*args: Any, **kwargs: Any) -> Any:
        return False if _goes_offline(None, kwargs.get("host")) else login(*args, **kwargs)

    wandb.init, wandb.login = start, log_in
    with suppress(KeyError, AttributeError):
        _keep_artifacts_in_runs(sys.modules["wandb.sdk.interface.interface"].InterfaceBase)


def _goes_offline(mode: str | None, server: str | None = None) -> bool:
    from bundle_runner.downloads.network import reaches

    if (mode or os.environ.get("WANDB_MODE")) in _NOT_ONLINE:
        return False
    if reaches(server := server or _server()):
        return False
    if os.environ.get("WANDB_MODE") != "offline":
        note = (
            f"this node cannot reach {server}, so W&B runs offline; `bundle pull` says how to sync"
        )
        print(f"note: {note}", file=sys.stderr)
    os.environ["WANDB_MODE"] = "offline"
    return True


def _server() -> str:
    import configparser

    settings = configparser.ConfigParser(interpolation=None)
    folder = os.environ.get("WANDB_CONFIG_DIR") or os.path.expanduser("~/.config/wandb")
    with suppress(configparser.Error):
        settings.read(os.path.join(folder, "settings"))
    return os.environ.get("WANDB_BASE_URL") or settings.get("default", "base_url", fallback=_SERVER)


def _keep_artifacts_in_runs(interface: Any) -> None:
    """W&B records where each file of an artifact lies on this node, which the laptop cannot use."""
    describe = interface._make_artifact  # noqa: SLF001

    @functools.wraps(describe)
    def describe_for_sync(*args: Any, **kwargs: Any) -> Any:
        record, run = describe(*args, **kwargs), sys.modules["wandb"].run
        for entry in record.manifest.contents if run and run.offline else ():
            if entry.local_path:
                folder, file = Path(run.settings.sync_dir), Path(entry.local_path)
                if folder not in file.parents:
                    (folder / "artifacts").mkdir(exist_ok=True)
                    file = Path(shutil.copy(file, folder / "artifacts" / os.urandom(8).hex()))
                entry.local_path = str(file.relative_to(folder.parents[1]))
        return record

    interface._make_artifact = describe_for_sync  # noqa: SLF001
