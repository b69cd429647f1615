import importlib
import pickle
import shutil
import sys

import pytest

import bundler
from bundler import BundleError, JobError


@pytest.fixture
def work(user, monkeypatch):
    monkeypatch.chdir(user.copy("jobs").folder)
    monkeypatch.syspath_prepend(user.folder)
    yield importlib.import_module("work")
    del sys.modules["work"]


def ship(target, **kwargs):
    return bundler.ship(bundler.build(target, kwargs=kwargs), cluster="local")


def test_none_is_a_result(work):
    job = ship("work:echo")
    assert job.result() is None
    assert job.status() == "succeeded"
    assert job.logs() == "work.py is being imported\n"


def test_an_exception_keeps_its_type_and_shows_the_users_lines(work):
    with pytest.raises(work.Diverged, match="the loss is inf") as caught:
        ship(work.fail).result()
    assert 'raise Diverged(f"the loss is {loss}")' in str(caught.value.__cause__)
    assert "runner" not in str(caught.value.__cause__)


def test_a_class_that_is_not_to_be_had_here_is_named(user, work):
    user.write(
        {
            "away.py": "class Odd(Exception): pass\ndef fail(): raise Odd('x')\ndef give(): return Odd()"
        }
    )
    failing, giving = ship("away:fail"), ship("away:give")
    (user.folder / "away.py").unlink()
    with pytest.raises(JobError, match=r"raised away\.Odd: x"):
        failing.result()
    with pytest.raises(JobError, match="No module named 'away'"):
        giving.result()


def test_a_job_can_be_followed_waited_for_and_found_again(work, tmp_path):
    job = ship("work:wait_for", gate=str(tmp_path / "gate"))
    lines = job.logs(follow=True)
    assert [next(lines)[:7] for _ in range(2)] == ["work.py", "waiting"]
    with pytest.raises(TimeoutError):
        job.result(timeout=0.1)
    assert bundler.Job.attach(job.id[:6]).status() == "running"
    (tmp_path / "gate").touch()
    assert list(lines) == ["released\n"]
    assert pickle.loads(pickle.dumps(job)).result() == "through"
    assert job.cancel() is False


def test_a_job_is_not_made_from_its_id():
    with pytest.raises(BundleError, match=r"Job\.attach"):
        bundler.Job("3fa8")


def test_outputs_are_pulled_without_losing_an_edit(user, work):
    user.write({"main.py": "def run(): open('out.txt', 'w').write('theirs')"})
    bundler.build("main:run", output="kept.tar.gz")
    job, file = (
        bundler.ship(bundler.Bundle("kept.tar.gz"), cluster="local"),
        user.folder / "out.txt",
    )
    job.result()
    assert job.pull() == [file]
    file.write_text("mine")
    with pytest.raises(BundleError, match="force=True"):
        job.pull()
    assert file.read_text() == "mine"
    assert job.pull("other")[0].read_text() == job.pull(force=True)[0].read_text() == "theirs"


@pytest.mark.own_root
def test_a_venv_that_is_removed_after_its_check_is_made_again(work, tmp_path):
    first = ship("work:echo")  # It holds the connection, which remembers the check.
    first.result()
    shutil.rmtree(tmp_path / "home/host/envs")
    assert ship("work:echo", value=2).result() == 2


def test_a_cancelled_job_has_no_result(work):
    job = ship("work:wait_for", gate="/never")
    assert job.cancel() is True
    with pytest.raises(JobError) as caught:
        job.result()
    assert caught.value.state == job.status() == "cancelled"


def test_each_edit_gets_its_own_answer(user, work):
    bundles = []
    for text in ("def f(x): return x + 1", "def f(x): return x * 10"):
        user.write({"edited.py": text})
        bundles.append(bundler.build("edited:f", [2]))
    jobs = [bundler.ship(bundle, "local") for bundle in bundles]
    assert [job.result() for job in jobs] == [3, 20]


def test_a_bundles_file_is_temporary_unless_it_is_named(work, tmp_path):
    bundle = bundler.build("work:echo")
    path = bundle.path
    del bundle
    assert not path.exists()
    bundler.build("work:echo", [1], output=tmp_path / "kept.tar.gz")
    assert bundler.ship(tmp_path / "kept.tar.gz", "local", env={"DEBUG": True}).result() == 1


@pytest.mark.parametrize(
    "options", [{"cpus": "4"}, {"mem": 8}, {"modules": "gcc"}, {"time": "1:30"}]
)
def test_a_bad_option_is_refused(work, options):
    with pytest.raises(BundleError, match=next(iter(options))):
        bundler.ship(bundler.build("work:echo"), "local", **options)


def test_there_is_no_context_outside_a_job():
    with pytest.raises(BundleError, match="outside a job"):
        bundler.context()


def test_a_job_cannot_submit_jobs(user, work):
    user.write({"forks.py": "import bundler\ndef f(): bundler.build(f)"})
    with pytest.raises(BundleError, match="a job cannot build"):
        ship("forks:f").result()
