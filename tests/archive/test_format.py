import os
import random
import shutil
import subprocess
import sys
import tarfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bundle_runner.formats.manifest import Member
from bundler.contents.tar_headers import header_of
from tests.support.pythons import find_python
from tests.support.user import User


def test_the_same_inputs_give_the_same_bytes_anywhere(user, tmp_path):
    user.copy("data").bundle(
        "build", "main:run", "--arg", "split=a", "--arg", "corpus_dir=b", "-o", "../a.tar.gz"
    )
    other = User(tmp_path / "it's $omewhere élse").copy("data")
    for file in other.folder.rglob("*"):
        os.utime(file, (1, 1))
        file.chmod(0o777)
    elsewhere = {
        "BUNDLE_HOME": str(tmp_path / "other home"),
        "TZ": "Asia/Tokyo",
        "PYTHONHASHSEED": "7",
    }
    other.bundle(
        "build",
        "main:run",
        "--arg",
        "corpus_dir=b",
        "--arg",
        "split=a",
        "-o",
        "../b.tar.gz",
        env=elsewhere,
    )
    assert (tmp_path / "a.tar.gz").read_bytes() == (tmp_path / "b.tar.gz").read_bytes()


def test_members_are_sorted_and_say_nothing_of_this_machine(user, tmp_path):
    with tarfile.open(user.copy("branches").build(output="b.tar.gz").path) as archive:
        first, *rest = archive.getnames()
        assert (first, rest) == ("manifest.json", sorted(rest))
        assert {
            ".python-version",
            "calls/0.pkl",
            "requirements.txt",
            "runner.pyz",
            "src/main.py",
        } <= set(rest)
        assert len({(m.mtime, m.uid, m.gid, m.uname, m.mode) for m in archive}) == 1
        assert not any(bytes(tmp_path.parent) in archive.extractfile(m).read() for m in archive)


def test_editing_code_or_arguments_changes_only_that_identity(user):
    def identities(**kwargs):
        manifest = user.manifest(kwargs=kwargs)
        return manifest.code_id, manifest.environment_id, manifest.id

    user.write({"main.py": "import yaml\ndef run(x=0): pass"})
    first, other_call = identities(), identities(x=1)
    user.write({"main.py": "import yaml\ndef run(x=0): return 1"})
    edited = identities()
    assert [a == b for a, b in zip(first, other_call, strict=True)] == [True, True, False]
    assert [a == b for a, b in zip(first, edited, strict=True)] == [False, True, False]


def test_tar_opens_a_stream_of_stored_and_packed_members(user):
    files = {
        "a.bin": random.Random(0).randbytes(3 << 20),
        "b.txt": b"text " * (1 << 20),
        "é" * 90: b"long name",
    }
    user.write({**files, "main.py": "def run(): pass", "tool.sh": "#!/bin/sh\n"})
    (user.folder / "tool.sh").chmod(0o755)
    bundle = user.build(include=(*files, "tool.sh"), output="b.tar.gz")
    assert bundle.path.stat().st_size < 3.5 * (1 << 20)
    subprocess.run(["tar", "xf", "b.tar.gz"], cwd=user.folder, check=True)
    assert all((user.folder / "src" / name).read_bytes() == data for name, data in files.items())
    assert os.access(user.folder / "src/tool.sh", os.X_OK)


def unpack(user, tmp_path, target, **options):
    host = User(tmp_path / "host")
    subprocess.run(
        ["tar", "xf", user.build(target, output="b.tar.gz", **options).path],
        cwd=host.folder,
        check=True,
    )
    shutil.rmtree(user.folder)
    return host


def test_it_runs_by_hand_with_only_venv_and_pip(user, tmp_path):
    user.copy("renamed_dists")
    host = unpack(user, tmp_path, "main:run")
    bare = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    python = sys._base_executable
    assert host.execute([python, "runner.pyz"], env=bare).stdout == "('attr', {'a': 1}, 2)\n"
    assert list((tmp_path / "home/host/envs").glob("*/*/bin/pip"))


@pytest.mark.own_root
def test_the_runner_works_on_python_3_9(user, tmp_path):
    host = unpack(user.copy("jobs"), tmp_path, "work:fail", python="3.9")
    done = host.execute([find_python("3.9"), "runner.pyz"], expect=1)
    assert "Python 3.9" in done.stderr
    assert done.stderr.endswith("work.Diverged: the loss is inf\n")


@given(st.text("ab/. é", min_size=1, max_size=120), st.integers(0, 1 << 38), st.booleans())
@example("a" * 100, 8**11 - 1, True)
@example("a" * 101, 0, False)
@example("a", 8**11, False)
def test_a_header_is_the_one_that_tarfile_writes(path, size, is_executable):
    expected = tarfile.TarInfo(path)
    expected.size, expected.mode = size, 0o755 if is_executable else 0o644
    expected.mtime = 315532800
    assert header_of(Member(path, "", size, is_executable)) == expected.tobuf(tarfile.PAX_FORMAT)
