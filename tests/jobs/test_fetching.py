"""A host's listing decides which files come back, but never where they are written."""

from types import SimpleNamespace

import pytest

from bundle_runner.errors import HostError
from bundler.transfer.fetch import Output, copy_folder, read_files
from bundler.transfer.pull import pull
from bundler.transport.agent import Agent
from bundler.transport.base import FileInfo
from bundler.transport.processes import LocalLink


def pulling(store, file, folder):
    pull(store, "ab", [Output("/run/file", file)], folder, force=True)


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


def test_files_of_any_sizes_arrive_in_order_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("bundler.transfer.fetch._BATCH_FILES", 3)
    monkeypatch.setattr("bundler.transfer.fetch.PIECE_BYTES", 100)
    contents = [bytes([n]) * size for n, size in enumerate([0, 1, 2, 3, 60, 60, 500, 1, 1, 200])]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    listed = [(f"{tmp_path}/{n}", len(each)) for n, each in enumerate(contents)]
    host = Agent("here", LocalLink(), None, is_local=True)
    assert [b"".join(p.data for p in pieces) for pieces in read_files(host, listed)] == contents
