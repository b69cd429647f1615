"""What the code may read travels whole, or the build is refused. Nothing private goes on a guess."""

import stat
import tarfile

import pexpect
import pytest

from bundler import BundleError
from tests.inputs.cases import TOKEN, SameAsAtHome, notebook, sparse, write
from tests.support.user import paths


class TestLocally(SameAsAtHome):
    verb, cluster = "run", "local"

    @pytest.fixture
    def shipper(self, user):
        return user


DEFAULT = (
    "import argparse, os\np = argparse.ArgumentParser()\np.add_argument('--x', default='data')"
)
TOO_LARGE = {
    "a glob": "import glob; glob.glob('data/*/*.bin')",
    "a default": f"{DEFAULT}\nos.listdir(p.parse_args().x)",
    "a fallback": "import os, pathlib; pathlib.Path(os.environ.get('UNSET', 'data')).glob('*/*')",
    "a library's argument": "import numpy; numpy.DataSource('./data')",
}


@pytest.mark.parametrize("way", TOO_LARGE)
def test_a_folder_over_the_limit_is_refused_and_never_halved(user, way):
    user.write({"t.py": TOO_LARGE[way], "data/small/a.bin": "1"})
    sparse(user.folder / "data/large/b.bin", 120_000_000)
    with pytest.raises(BundleError, match=r"(?s)t.py:\d reads data.*--data data,"):
        user.command_manifest("t.py")


def test_on_a_terminal_the_refusal_offers_data(user):
    user.write({"t.py": "import os; print(os.listdir('data'), 'listed')"})
    sparse(user.folder / "data/b.bin", 101_000_000)
    terminal = user.at_terminal("run", "t.py")
    terminal.expect_exact("as --data data? [y/N]")
    terminal.sendline("y")
    terminal.expect_exact("['b.bin'] listed")
    terminal.expect(pexpect.EOF)
    assert user.bundle("run").stdout == "['b.bin'] listed\n"


def test_large_outputs_that_the_job_reads_are_not_offered_as_read_only_data(user):
    user.write({"t.py": "import os; os.makedirs('runs', exist_ok=True); os.listdir('runs')"})
    sparse(user.folder / "runs/a.pt", 101_000_000)
    said = user.refused("build", "t.py")
    assert ("--include runs" in said, "--data" in said) == (True, False)


def test_a_git_lfs_pointer_is_refused(user):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    user.write({"t.py": "open('w.pt', 'rb')", "w.pt": pointer, "other.py": ""}).commit()
    assert "git lfs pull" in user.refused("build", "t.py")
    user.bundle("build", "other.py")


@pytest.mark.parametrize("text", ["~/sets", "../sets", "@/sets"])
def test_data_outside_the_project(user, tmp_path, monkeypatch, text):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = text.replace("@", str(tmp_path))
    script = f"""
        import glob, os
        for file in glob.glob(os.path.expanduser("{path}/*.csv")): print(os.path.realpath(file))
        open(os.path.expanduser("~/made"), "w").close()
    """
    user.write({"t.py": script, "../sets/a.csv": ""})
    assert user.bundle("run", "t.py", "--data", path).stdout.endswith("/files/a.csv\n")
    assert (tmp_path / "made").exists()


def test_what_a_job_writes_beside_data_in_the_home_folder_is_kept(user, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    script = """
        import os
        os.chdir(os.environ["HOME"])
        os.mkdir("a/empty")
        for name in ("a/beside", "draft"): open(name, "w").write("new")
        os.replace("draft", "replaced")
    """
    user.write({"t.py": script, "../a/sets/x.csv": "x", "../replaced": "old"})
    user.bundle("run", "t.py", "--data", "~/a/sets")
    texts = [(tmp_path / name).read_text() for name in ("a/beside", "replaced", "a/sets/x.csv")]
    assert (texts, (tmp_path / "a/empty").is_dir()) == (["new", "new", "x"], True)


@pytest.mark.parametrize("has_git", [True, False])
def test_untracked_files_travel_only_on_evidence(user, has_git):
    script = f"{DEFAULT.replace('data', 'private')}\np.add_argument('--mode'); print(p.parse_known_args(), 'salaries.csv')"
    user.write({"t.py": script, "c.yaml": "betas: [0.8, 1.2]", ".gitignore": "private/\nnotes/"})
    user = user.commit() if has_git else user
    private = ["passwords.txt", ".env_prod", ".s3cfg", "kubeconfig.yaml", "salaries.csv"]
    user.write(dict.fromkeys([*private, "private/a.csv", "notes/backup/b.txt", "new.py"], ""))
    manifest = user.command_manifest("t.py", "--mode", "backup", "--config", "c.yaml")
    assert paths(manifest) - {".gitignore"} == {"t.py", "c.yaml", "new.py"}


LEAKS = {
    "a config": ({"t.py": "import os; os.listdir('conf')", "conf/a.yaml": f"key: {TOKEN}"}, ()),
    "credentials": ({"t.py": "import os; os.listdir('conf')", "conf/id_rsa": ""}, ()),
    "credentials in --data": ({"t.py": "", "data/.netrc": ""}, ("--data", "data")),
    "a module": ({"t.py": "import keys", "keys.py": f"KEY = '{TOKEN}'"}, ()),
    "--setenv": ({"t.py": ""}, ("--setenv", f"A={TOKEN}")),
    "--setenv by its name": ({"t.py": ""}, ("--setenv", "DB_PASS=hunter2")),
    "a word": ({"t.py": ""}, ("--", TOKEN)),
    "an option": ({"t.py": ""}, ("--", "--password", "hunter2")),
}


@pytest.mark.parametrize("way", LEAKS)
def test_a_secret_is_refused_and_never_shown(user, way):
    files, flags = LEAKS[way]
    said = user.write(files).refused("run", "t.py", *flags)
    assert ("--secret" in said or "--exclude" in said, TOKEN in said, "hunter2" in said) == (
        True,
        False,
        False,
    )


def test_a_token_in_an_argument_of_a_built_bundle_is_refused(user):
    user.write({"main.py": "def run(key=''): pass"})
    assert "--secret" in user.refused("build", "main:run", "--arg", f"key={TOKEN}")
    user.bundle("build", "main:run", "-o", "b.tar.gz")
    assert "--secret" in user.refused("run", "b.tar.gz", "--arg", f"key={TOKEN}")
    user.write({"t.py": ""}).bundle("build", "t.py", "-o", "c.tar.gz")
    assert "--secret" in user.refused("run", "c.tar.gz", "--", "--password", "hunter2")


@pytest.mark.parametrize("value", [repr(TOKEN), "os.environ['WANDB_KEY']", "os.getenv('DB_PASS')"])
def test_a_global_that_holds_a_secret_is_refused(user, value):
    script = f"import os, bundler\nKEY = ({value}).strip()\ndef f(): return KEY\nbundler.remote(f, cluster='local')()"
    env = {"WANDB_KEY": "0123456789abcdef" * 2, "DB_PASS": "correct-horse"}
    assert "--secret" in user.script(script, expect=1, env=env).stderr


def test_a_notebooks_outputs_stay_behind(user):
    shown = {"output_type": "stream", "name": "stdout", "text": TOKEN}
    user.write({"t.py": "", "book.ipynb": notebook("print(1)", [shown])}).commit()
    user.bundle("build", "t.py", "-o", "b.tar.gz")
    with tarfile.open(user.folder / "b.tar.gz") as archive:
        sent = archive.extractfile("src/book.ipynb").read()
    assert (b"print(1)" in sent, TOKEN.encode() in sent) == (True, False)


def test_a_deleted_password_does_not_travel_in_the_commit(user):
    user.write({"t.sh": "git cat-file -p HEAD:db.ini", "db.ini": "pass = swordfish\n"}).commit()
    done = user.write({"db.ini": "\n"}).bundle("run", "t.sh", expect=1)
    assert "swordfish" not in done.stdout + done.stderr


def test_a_bundle_is_no_more_readable_than_what_it_holds(user):
    write(user, {"t.py": "open('a.csv')", "a.csv": ""})
    for mode in (0o644, 0o640, 0o600):
        (user.folder / "a.csv").chmod(mode)
        user.bundle("build", "t.py", "-o", "../b.tar.gz")
        assert stat.S_IMODE((user.folder.parent / "b.tar.gz").stat().st_mode) == mode


def test_a_shell_fails_on_a_folder_that_would_travel_in_part(user):
    files = {"t.sh": "ls $(cat where)", "where": "data", "data/README": "", "data/x.bin": ""}
    write(user, {**files, ".gitignore": "*.bin"})
    assert "--include data" in user.refused("run", "t.sh", expect=1)


def test_a_path_above_the_project_that_is_not_written_leaves_the_layout_alone(user):
    script = "import os, numpy; numpy.DataSource(destpath='../configs'); BASE = '../sets'; os.path.exists(os.path.join(BASE, 'a'))"
    assert user.write({"t.py": script}).command_manifest("t.py").cwd == "."


def test_an_exclude_from_the_root_is_no_absolute_path(user):
    top = f"/{user.folder.parts[1]}"
    user.write({"t.py": "open('a.csv')", "a.csv": ""})
    assert paths(user.command_manifest("t.py", exclude=(top,))) == {"t.py", "a.csv"}


def test_what_a_function_only_writes_does_not_change_its_bundle(user):
    before = user.write({"main.py": "def run(): open('out.txt', 'w')"}).manifest().id
    assert user.write({"out.txt": "earlier"}).manifest().id == before
