"""The agent saves round trips without losing a write or giving a stale answer."""

import pytest

from bundle_runner.errors import HostError
from bundler.transport.agent import Agent
from bundler.transport.base import ConnectionLost, Span, Upload
from bundler.transport.processes import LocalLink
from tests.support.user import eventually


class WatchedLink(LocalLink):
    """A real shell. It counts how often a reply is waited for, and can lose the next write."""

    round_trips = 0
    loses_next_write = False

    def open(self, command):
        pipe, has_written = super().open(command), []
        write, read = pipe.write, pipe.read

        def watched_write(data):
            if self.loses_next_write:
                self.loses_next_write = False
                raise ConnectionResetError
            has_written.append(True)
            write(data)

        def watched_read(most):
            self.round_trips += bool(has_written)
            has_written.clear()
            return read(most)

        pipe.write, pipe.read = watched_write, watched_read
        return pipe


@pytest.fixture
def link():
    return WatchedLink()


@pytest.fixture
def host(link):
    host = Agent("here", link, None, is_local=True)
    host.facts()
    link.round_trips = 0
    return host


def test_writes_travel_with_the_next_question(host, link, tmp_path):
    with host.together():
        host.put([Upload.of(f"{tmp_path}/a", b"1")])
        with host.together():
            host.put([Upload.of(f"{tmp_path}/b", b"22")])
        assert host.sizes([f"{tmp_path}/a", f"{tmp_path}/b"]) == [1, 2]
    assert link.round_trips == 1


def test_a_write_that_a_lost_connection_took_goes_with_the_next_try(host, link, tmp_path):
    with host.together():
        host.put([Upload.of(f"{tmp_path}/a", b"1")])
        link.loses_next_write = True
        with pytest.raises(ConnectionLost):
            host.sizes([f"{tmp_path}/a"])
        assert host.sizes([f"{tmp_path}/a"]) == [1]


def test_nothing_follows_a_write_that_failed(host, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HostError, match="file"), host.together():
        host.put([Upload.of(f"{tmp_path}/file/a", b"1"), Upload.of(f"{tmp_path}/b", b"")])
    assert not (tmp_path / "b").exists()


def test_an_answer_that_was_asked_for_ahead_is_used_once(host, link, tmp_path):
    (tmp_path / "a").write_text("old")
    spans = [Span(f"{tmp_path}/a")]
    host.ask_ahead(spans, (str(tmp_path), str(tmp_path), "?"))
    (tmp_path / "a").write_text("new")
    assert [file.path for file in host.files_and_links_in(str(tmp_path))] == ["a"]
    assert [file.path for file in host.matching(str(tmp_path), "?")] == ["a"]
    assert (host.read(spans), link.round_trips) == ([b"old"], 1)
    assert host.read(spans) == [b"new"]


@pytest.mark.parametrize("is_held", [False, True])
def test_an_answer_from_before_a_write_is_not_used(host, tmp_path, is_held):
    spans, upload = [Span(f"{tmp_path}/a")], Upload.of(f"{tmp_path}/a", b"new")
    host.ask_ahead(spans)
    with host.together():
        host.put([upload] if is_held else iter([upload]))
        assert host.read(spans) == [b"new"]


def test_an_answer_that_has_waited_too_long_is_not_used(host, tmp_path, monkeypatch):
    monkeypatch.setattr("bundler.transport.agent._FRESH_SECONDS", 0)
    host.ask_ahead([Span(f"{tmp_path}/a")])
    (tmp_path / "a").write_text("new")
    assert host.read([Span(f"{tmp_path}/a")]) == [b"new"]


def test_a_kept_login_starts_the_agent_and_gets_answers_in_one_round_trip(link, tmp_path):
    link.open_without_login = link.open
    (tmp_path / "a").write_text("text")
    host, spans = Agent("here", link, None, is_local=True), [Span(f"{tmp_path}/a")]
    host.start_early([f"{tmp_path}/./b"], spans)
    eventually(lambda: host.has_started, pause=0.001)
    assert host.resolve([f"{tmp_path}/./b"]) == [f"{tmp_path}/b"]
    assert (host.read(spans), link.round_trips) == ([b"text"], 1)
