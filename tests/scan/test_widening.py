"""Doubt widens a bundle, and what widening adds is never a cause of trouble."""

import shutil

import pytest

from bundler import BundleError
from bundler.scan.data import policy
from tests.support.packages import make_wheel
from tests.support.user import codes, direct_pins, note_codes, paths, pins

SPARE = {"spare.py": "import yaml", "notes.txt": ""}
DOUBTS = {
    "a module": "importlib.import_module(name)",
    "a folder on the path": "sys.path.append(name)",
    "a file": "(pathlib.Path(__file__).parent / name).read_text()",
    "code": "exec(name)",
    "a program": "subprocess.run([name, '--help'])",
}
IMPORTS = "import importlib, pathlib, subprocess, sys\n"


def optional_pins(manifest):
    return {pin.name for pin in manifest.requirements if pin.optional}


def sparse(file, size):
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "wb") as stream:
        stream.truncate(size)


@pytest.mark.parametrize("doubt", DOUBTS)
def test_something_computed_widens_and_says_why(user, doubt):
    user.write({**SPARE, "main.py": f"{IMPORTS}def run(name=None):\n    {DOUBTS[doubt]}"}).commit()
    manifest = user.manifest()
    assert (paths(manifest), optional_pins(manifest)) == ({"main.py", *SPARE}, {"PyYAML"})
    [note] = [note for note in manifest.notes if not note.minor]
    assert note.message.startswith("widened by 2 files and 1 pin, since main.py:3 ")
    assert codes(manifest) == []
    assert paths(user.manifest(scope="minimal")) == {"main.py"}


def test_what_the_function_cannot_reach_is_no_doubt(user):
    lib = "import importlib\ndef used(): pass\ndef unused(name): importlib.import_module(name)"
    main = "import lib\ndef run(): lib.used()\ndef main(): open('.env'); exec_(open('gone'))\nif __name__ == '__main__': main()"
    manifest = user.write({**SPARE, "lib.py": lib, "main.py": main, ".env": ""}).manifest()
    assert (paths(manifest), codes(manifest)) == ({"main.py", "lib.py"}, [])
    reaching = user.write({"main.py": "import lib\ndef run(): step()\ndef step(): lib.unused('x')"})
    assert "spare.py" in paths(reaching.manifest())


def test_a_module_whose_name_is_computed_runs(user):
    main = "import importlib\ndef run(parts=('steps', 'plain')): return importlib.import_module('.'.join(parts)).WORD"
    user.write({"main.py": main, "src/steps/plain.py": "import yaml\nWORD = yaml.safe_load('ok')"})
    assert user.result("main:run") == "ok"


def test_a_functions_arguments_and_configs_bring_what_they_name(user):
    main = "import json\ndef run(config): return open(json.load(open(config))['corpus']).read()"
    user.write(
        {
            "main.py": main,
            "a.json": '{"corpus": "data/a.dat"}',
            "data/a.dat": "ok",
            ".gitignore": "data",
        }
    )
    assert codes(user.manifest(kwargs={"config": "a.json"})) == []
    assert user.result("main:run", "--arg", "config=a.json") == "ok"


CONFIGS = {
    "c.yaml": "model:\n  kind: !cls attrs.define  # see unused/a.dat\n  files:\n    - ${root}/my data/a.dat",
    "c.json": '{"model":{"kind":"attrs.define","files":["my data/a.dat"]}}',
    "c.toml": "[model]\nkind = 'attrs:define'\nfiles = ['my data/*.dat']",
    "c.ini": "[model]\r\nkind = attrs.define\r\nfiles = my data/a\r\n",
    "c.gin": "import attrs\nload.files = 'my data'",
    "c.py": "model = dict(kind='attrs.define', files='my data/a.dat')",
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_configs_strings_bring_modules_and_ignored_data(user, name):
    user.write(
        {
            "go.py": "",
            name: CONFIGS[name],
            "my data/a.dat": "",
            "unused/a.dat": "",
            ".gitignore": "*.dat",
        }
    )
    manifest = user.commit().command_manifest("python", "go.py", f"--config={name}")
    assert {path for path in paths(manifest) if path.endswith(".dat")} == {"my data/a.dat"}
    assert (set(pins(manifest)), codes(manifest)) == ({"attrs"}, [])


@pytest.mark.parametrize(
    ("words", "config"),
    [
        (["--config=c.yaml"], "resume: store/epoch=3-step=9.ckpt  # Not store/other=1.ckpt"),
        (["--config=c.yaml"], "load: [store/epoch=3-step=9.ckpt, last]"),
        (["--config=c.yaml"], "extra: --resume=store/epoch=3-step=9.ckpt"),
        (["--config=c.yaml"], "store=store/epoch=3-step=9.ckpt"),
        (["store/epoch=3-step=9.ckpt"], ""),
        (["ckpt_path='store/epoch=3-step=9.ckpt'"], ""),
        ([r"ckpt_path=store/epoch\=3-step\=9.ckpt"], ""),
    ],
)
def test_a_path_with_an_equals_sign(user, words, config):
    files = {"store/epoch=3-step=9.ckpt": "", "store/other=1.ckpt": "", ".gitignore": "*.ckpt"}
    user.write(files | {"go.py": "", "c.yaml": config}).commit()
    sent = paths(user.command_manifest("python", "go.py", *words))
    assert {path for path in sent if path.endswith(".ckpt")} == {"store/epoch=3-step=9.ckpt"}


def test_a_setting_picks_one_data_set_of_several(user):
    script = "import os, sys\ncorpus = 'large'\nexec(open(sys.argv[1]).read())\nprint(open(os.path.join('corpora', corpus, 'text.dat')).read())"
    user.write(
        {
            "go.py": script,
            "small.py": "corpus = 'small'",
            "corpora/small/text.dat": "ok",
            ".gitignore": "*.dat",
        }
    )
    sparse(user.folder / "corpora/large/text.dat", 101_000_000)
    assert user.commit().output_of("python", "go.py", "small.py") == "ok\n"


def test_an_argument_names_a_module(user):
    user.write({"go.py": "import pkgutil, sys; print(pkgutil.resolve_name(sys.argv[1]))"})
    assert user.output_of("python", "go.py", "attrs:__name__") == "attrs\n"


def test_too_much_data_is_named_before_the_queue(user):
    user.write({"go.py": "", "reads.py": "open('data/big.bin')"})
    sparse(user.folder / "data/big.bin", 101_000_000)
    with pytest.raises(BundleError, match=r"(?s)the job reads data,.*--data data"):
        user.command_manifest("python", "go.py", "--data-dir", "data")
    with pytest.raises(BundleError, match=r"(?s)reads.py:1 reads data/big.bin.*--mount"):
        user.command_manifest("python", "reads.py")


WRITES = """
    import argparse, os, time
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs")
    folder = os.path.join(parser.parse_known_args()[0].out, str(time.time_ns()))
    os.makedirs(folder)
    open(os.path.join(folder, "score.txt"), "w").close()
"""


@pytest.mark.parametrize("ignored", ["runs/", ""])
@pytest.mark.parametrize("has_git", [True, False])
def test_earlier_outputs_stay_home(user, ignored, has_git):
    user.write({"go.py": WRITES, ".gitignore": ignored})
    user = user.commit() if has_git else user
    user.write({"runs/1/score.txt": "", "wandb/run-1/config.yaml": "", "slurm-1.out": ""})
    manifest = user.command_manifest("python", "go.py")
    assert paths(manifest) - {".gitignore"} == {"go.py"}
    assert "earlier outputs stay here: runs" in [note.message for note in manifest.notes]
    assert user.output_of("python", "go.py") == ""


def test_an_output_that_the_job_reads_travels(user):
    sample = "import os, sys\nout_dir = sys.argv[1].partition('=')[2]\nopen(os.path.join(out_dir, 'ckpt'))"
    user.write({"sample.py": sample, "go.py": WRITES, "runs/1/ckpt": "", ".gitignore": "runs"})
    for words in (["sample.py", "--out_dir=runs/1"], ["go.py", "--init", "runs/1/ckpt"]):
        assert "runs/1/ckpt" in paths(user.command_manifest("python", *words))


@pytest.mark.parametrize("has_git", [True, False])
def test_secrets_and_what_is_not_the_projects_stay_home(user, has_git, tmp_path, monkeypatch):
    private = {".env": "", "id_rsa": "", ".bash_history": "", "note.py": "# it is correct-horse"}
    private["keys.py"] = "KEY = 'hf_" + "a1" * 17 + "'"
    foreign = {"env/pyvenv.cfg": "", "env/lib/a.py": "", "ignored/a.py": "", "../outside.py": ""}
    user.write({**private, **foreign, "go.py": "", "lib.py": "", ".gitignore": "ignored/"})
    monkeypatch.setenv("MY_SECRET", "correct-horse")
    links = {"link.py": tmp_path / "outside.py", "dangling": "nowhere", "self": "self", "up": "."}
    for name, target in links.items():
        (user.folder / name).symlink_to(target)
    user = user.commit() if has_git else user
    user.write({"untracked.py": f"WANDB_KEY = '{'0123456789abcdef' * 2}01234567'"})
    manifest = user.command_manifest("python", "go.py")
    assert (paths(manifest) - {".gitignore"}, codes(manifest)) == ({"go.py", "lib.py"}, [])
    noted = {note.message.split()[0] for note in manifest.notes if note.code == "secret-file"}
    assert noted == {"untracked.py", *(private if has_git else ("keys.py", "note.py"))}


def test_a_script_in_the_home_folder_takes_only_code_along(user, monkeypatch):
    monkeypatch.setenv("HOME", str(user.folder))
    user.write({"go.py": "", "lib.py": "", "diary.txt": "", "mail/a.py": ""})
    assert paths(user.command_manifest("python", "go.py")) == {"go.py", "lib.py"}


def test_broken_files_that_widening_adds_cause_nothing(user):
    user.write(
        {
            "go.py": "",
            "old.py": "print 'x'",
            "a.py": "import nowhere; open('gone')",
            "c.yaml": b"\xff\0_target_: gone.X",
        }
    ).commit()
    manifest = user.command_manifest("python", "go.py")
    assert (len(paths(manifest)), codes(manifest), note_codes(manifest)) == (4, [], ["widened"])


def test_above_the_limits_code_goes_first_and_no_data_set_is_halved(user, monkeypatch):
    monkeypatch.setattr(policy, "MOST_BYTES", 1000)
    user.write({"go.py": "", "lib.py": "#" * 600, "a.csv": "x" * 300, "docs/a.png": "x" * 350})
    user.write({"shards/a/0.bin": "x", "shards/b/1.dat": "x" * 2000}).commit()
    manifest = user.command_manifest("python", "go.py")
    assert paths(manifest) == {"go.py", "lib.py", "a.csv"}
    assert "narrowed" in note_codes(manifest)


def test_scope_all_is_the_whole_project_and_environment(user):
    user.write({"main.py": "def run(): pass", ".gitignore": "*.dat", "a.dat": "", ".env": ""})
    manifest = user.manifest(scope="all")
    assert paths(manifest) == {"main.py", ".gitignore", "a.dat"}
    assert {"pandas", "attrs", "SQLAlchemy"} <= optional_pins(manifest)
    sparse(user.folder / "huge.dat", 2_100_000_000)
    with pytest.raises(BundleError, match="at most 2 GB"):
        user.manifest(scope="all")


def test_declared_dependencies_plug_ins_and_extras_are_pinned_if_installed(user, install, index):
    make_wheel(index, "lib", requires=["speed; extra == 'fast'", "checker; extra == 'test'"])
    make_wheel(index, "by-group", entry_points="[lib.backends]\na = by_group:VERSION\n")
    make_wheel(index, "by-namespace", files={"lib_plugins/colour/__init__.py": ""})
    others = ["speed", "checker", "declared", "unrelated"]
    install("lib", "by-group", "by-namespace", *(make_wheel(index, n) and n for n in others))
    user.write({"go.py": "import lib", "requirements.txt": "declared\nnot-installed"})
    manifest = user.command_manifest("python", "go.py")
    assert direct_pins(manifest) == {"lib"}
    assert optional_pins(manifest) == {"speed", "by-group", "by-namespace", "declared"}


def test_nothing_is_pinned_on_a_guess(user, install):
    install()
    user.write(
        {"go.py": "import sys\nif sys.argv[1:]:\n    import dashboard", "requirements.txt": "attrs"}
    )
    manifest = user.command_manifest("python", "go.py")
    assert (pins(manifest), codes(manifest)) == ({}, [])


def test_with_nothing_installed_a_dependencys_dependency_is_found(user, install):
    install()
    user.write({"go.py": "import dateutil", "requirements.txt": "pandas\nattrs"})
    manifest = user.command_manifest("python", "go.py")
    assert (direct_pins(manifest), codes(manifest)) == ({"python-dateutil"}, [])


def test_a_pin_that_the_target_cannot_have_is_dropped(user):
    user.write({"go.py": "import attrs", "spare.py": "import numpy, openpyxl"})
    for options in ({"platform": "macos-aarch64"}, {"platform": "macos-aarch64", "wheels": True}):
        manifest = user.command_manifest("python", "go.py", **options)
        assert set(pins(manifest)) == {"attrs", "openpyxl", "et-xmlfile"}
        assert ("dropped-pin" in note_codes(manifest), codes(manifest)) == (True, [])


def test_an_optional_pin_that_the_host_cannot_get_is_sent(user, install, index):
    wheel = make_wheel(index, "private")
    install("private", "attrs", "pyyaml")
    wheel.unlink()
    user.write(
        {
            "go.py": "import yaml; print(__import__('at' + 'TRS'.lower()).NOTHING)",
            "spare.py": "import private, attrs",
        }
    )
    said = user.bundle("run", "go.py")
    assert "cannot install private, so it is supplied from here" in said.stderr
    assert "left out" not in said.stderr
    assert "NOTHING\n" in said.stdout


def test_a_wheel_from_a_path_travels_as_that_wheel(user, install, index, tmp_path):
    make_wheel(index, "lib", "1.0")
    own = {"lib/__init__.py": "VERSION = 'ours'\ndef f(): import nowhere; open('gone')"}
    install("pyyaml", make_wheel(tmp_path / "built", "lib", "1.0", files=own))
    user.write({"main.py": "import lib, yaml\ndef run(): return yaml and lib.VERSION"})
    manifest = user.build(output="b.tar.gz").manifest
    assert (paths(manifest), manifest.notes, list(manifest.wheels)) == ({"main.py"}, (), ["lib"])
    assert user.result("b.tar.gz") == user.result("main:run", "--hashes") == "ours"
    shutil.rmtree(tmp_path / "built")
    assert user.result("main:run") == "ours"


def test_code_that_asks_git_gets_the_answers_that_it_gets_at_home(user):
    ask = "git rev-parse HEAD; git branch; git describe --always --dirty; git status -s -uno; git diff"
    user.write({"ask.sh": ask, "lib/a.py": "old", "b.py": "", ".env": ""}).commit()
    user.execute(["git", "remote", "add", "origin", "https://me:token@git.example/x"])
    user.write({"lib/a.py": "new"})
    assert user.output_of("bash", "ask.sh") == user.execute(["bash", "ask.sh"]).stdout
    assert user.json("pull")["fetched"] == []
    first, second = (user.command_manifest("bash", "ask.sh") for _ in range(2))
    assert (first.id == second.id, ".git/config" in paths(first)) == (True, False)


def test_why_explains_each_and_fail_on_still_matches(user):
    user.write({**SPARE, "main.py": f"{IMPORTS}def run(name=None):\n    {DOUBTS['a module']}"})
    user.commit()
    user.bundle("build", "main:run", "-o", "b.tar.gz")
    assert "which widening sends" in user.bundle("inspect", "b.tar.gz", "--why", "notes.txt").stdout
    assert "spare.py:1 imports yaml" in user.bundle("inspect", "b.tar.gz", "--why", "pyyaml").stdout
    user.bundle("check", "b.tar.gz", "--strict")
    for code in ("dynamic-import", "widened"):
        user.write({"pyproject.toml": f"[tool.bundle.check]\nfail_on = ['{code}']"})
        assert [each["code"] for each in user.json("check", "b.tar.gz", expect=1)["findings"]] == [
            code
        ]


def test_an_executors_later_call_brings_the_file_that_it_names(user):
    script = """
        import bundler
        def read(name): return open(name).read()
        with bundler.Executor("local", 1) as pool:
            print([pool.submit(read, "".join([name, ".", "dat"])).result() for name in "ab"])
    """
    user.write({"a.dat": "1", "b.dat": "2", ".gitignore": "*.dat"})
    assert user.script(script).stdout == "['1', '2']\n"


@pytest.mark.parametrize("names", ["data/{}", "data/{}/a"])
def test_scope_all_refuses_what_it_cannot_list_whole(user, monkeypatch, names):
    monkeypatch.setattr("bundler.project.inventory.MOST_FILES", 10)
    user.write({"main.py": "def run(): pass", **{names.format(n): "" for n in range(21)}})
    with pytest.raises(BundleError, match="--scope all sends at most"):
        user.manifest(scope="all")
    assert paths(user.manifest(scope="all", exclude=("data",))) == {"main.py"}
