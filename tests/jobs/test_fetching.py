"""A host's listing decides which files come back, but never where they are written."""

from types import SimpleNamespace

import pytest

from bundle_runner.errors import HostError
from bundler.backends.copying import copy_folder
from bundler.transfer.fetch import pull
from bundler.transport.base import FileInfo


def pulling(store, file, folder):
    list(pull(store, "ab", [("/run/file", file)], folder, force=True))


def copying(store, file, folder):
    copy_folder(store, "/run", folder)


@pytest.mark.parametrize("fetch", [pulling, copying])
@pytest.mark.parametrize("name", ["../mine", "a/../../mine", "{around}/mine"])
def test_a_name_that_leaves_the_folder_is_refused(tmp_path, monkeypatch, fetch, name):
    monkeypatch.setenv("BUNDLE_HOME", str(tmp_path / "home"))
    (tmp_path / "mine").write_text("mine")
    file = FileInfo(name.format(around=tmp_path), size=6, modified=1)
    store = SimpleNamespace(files_in=lambda _: [file], read=lambda spans: [b"theirs"] * len(spans))
    with pytest.raises(HostError, match="outside the job's folder"):
        fetch(store, file, tmp_path / "copy")
    assert (tmp_path / "mine").read_text() == "mine"
