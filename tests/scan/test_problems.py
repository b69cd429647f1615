import pytest

from bundler import BundleError
from tests.support.packages import make_venv
from tests.support.pythons import find_python
from tests.support.user import codes, note_codes, paths, pins


def test_all_errors_come_together_with_their_chains(user):
    message = user.copy("broken").refused("build", "main:run")
    assert "main.py:2 imports 'nowhere', which is neither in this project nor installed" in message
    assert "augment.py:5 imports 'cv2'" in message
    assert "needed by: main:run → augment (main.py:1)" in message
    assert "augment.py:1 imports 'laod' from helpers" in message
    assert "did you mean 'load'?" in message
    assert "opencv" not in message
    assert "plotting_library" not in message
    assert not list(user.folder.glob("*.tar.gz"))


def test_building_runs_no_user_code(user):
    trap = "open('ran', 'w')\n"
    user.write({"pkg/__init__.py": trap, "pkg/mod.py": trap + "def run(): pass"})
    user.bundle("build", "pkg.mod:run")
    assert not (user.folder / "ran").exists()


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("trian:fit", "did you mean 'train'?"),
        ("train:fti", "did you mean 'fit'?"),
        ("train:Model.scroe", "did you mean 'Model.score'?"),
        ("pkg.mdo:run", "did you mean 'pkg.mod'?"),
        ("trian.py:fit", "did you mean 'train.py'?"),
        ("train", "mod:func"),
        ("train:", "mod:func"),
        ("train:Model.score", "Model() needs size"),
        ("train:hidden", "only under"),
        ("typo:run", "typo.py:2 has a syntax error"),
        ("uses_typo:run", "typo.py:2 has a syntax error"),
        ("climbs:run", "above its top-level package"),
    ],
)
def test_a_bad_target_is_named(user, target, expected):
    user.write(
        {
            "train.py": """
                def fit(): pass
                class Model:
                    def __init__(self, size): pass
                    def score(self): pass
                if __name__ == "__main__":
                    def hidden(): pass
            """,
            "pkg/mod.py": "def run(): pass",
            "typo.py": "def run():\n    return (1 2\n",
            "uses_typo.py": "import typo\ndef run(): pass",
            "climbs.py": "from . import train\ndef run(): pass",
        }
    )
    with pytest.raises(BundleError) as caught:
        user.build(target)
    assert expected in str(caught.value)


WARNINGS = {
    "dynamic-import": (
        "import importlib; importlib.import_module(name)",
        {"include": ("extra.py",)},
    ),
    "dynamic-sys-path": ("import sys; sys.path.append(name)", {"include": ("extra.py",)}),
    "dynamic-path": (
        "import pathlib; (pathlib.Path(__file__).parent / name).read_text()",
        {"include": ("extra.py",)},
    ),
    "missing-import": ("name and __import__('absent') if name else 0", {"exclude": ("absent",)}),
    "missing-file": ("open('log', 'w'), open('absent.csv')", {"exclude": ("absent.csv",)}),
    "undefined-name": ("return nmae", None),
}


@pytest.mark.parametrize("code", WARNINGS)
def test_a_warning_has_its_line_and_an_option_settles_it(user, code):
    line, option = WARNINGS[code]
    user.write({"extra.py": ""})
    user.write({"main.py": f"def run(name=None):\n    {line}\n"})
    [warning] = user.manifest(scope="minimal").warnings
    assert (warning.code, warning.file, warning.line) == (code, "main.py", 2)
    if option:
        assert codes(user.manifest(scope="minimal", **option)) == []
    # With the default scope, only those stay warnings that make the job differ from home.
    is_likely = code in ("missing-file", "undefined-name")
    manifest = user.manifest()
    assert (code in codes(manifest), code in note_codes(manifest)) == (is_likely, not is_likely)


@pytest.mark.parametrize("scope", ["minimal", "auto"])
@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("open('local.yaml')", "local.yaml"),
        ("import os; os.listdir('local')", "local/a.yaml"),
        ("import local_keys", "local_keys.py"),
    ],
)
def test_an_ignored_file_that_may_hold_a_secret_travels_only_if_included(user, line, file, scope):
    files = {file: "api_key = 'a1b2c3d4e5'\n", ".gitignore": "local*"}
    user.write({"main.py": f"def run():\n    {line}\n", **files})
    with pytest.raises(BundleError, match=f"{file}, which is ignored by git and may hold a secret"):
        user.manifest(scope=scope)
    manifest = user.manifest(scope=scope, include=(file,))
    assert (file in paths(manifest), codes(manifest)) == (True, [])


def test_a_missing_import_that_the_call_may_never_meet_is_no_error(user):
    user.write({"main.py": "def run(): pass\ndef plot():\n    import absent"})
    assert codes(user.manifest(scope="minimal")) == ["missing-import"]
    assert (codes(user.manifest()), note_codes(user.manifest())) == ([], ["missing-import"])


def test_a_global_that_only_the_main_block_sets_warns(user):
    user.write({"main.py": "def run(): return args\nif __name__ == '__main__':\n    args = 1"})
    assert codes(user.manifest()) == ["undefined-name"]


def test_a_folder_of_logs_is_not_the_package_of_its_name(user):
    user.write({"main.py": "import wandb\ndef run(): pass", "wandb/debug.log": ""})
    with pytest.raises(BundleError, match="imports 'wandb'"):
        user.build()


def test_an_included_module_is_scanned_too(user):
    user.write(
        {"main.py": "def run(): pass", "plugins/a.py": "import yaml, helper", "helper.py": ""}
    )
    manifest = user.manifest(include=("plugins",))
    assert paths(manifest) == {"main.py", "plugins/a.py", "helper.py"}
    assert "PyYAML" in pins(manifest)


def test_an_include_that_matches_nothing_is_refused(user):
    with pytest.raises(BundleError, match="matches nothing"):
        user.write({"main.py": "def run(): pass"}).build(include=("*.cvs",))


@pytest.mark.parametrize(
    ("test", "platform", "python", "taken"),
    [
        ("sys.platform == 'darwin'", "macos-aarch64", "3.11", True),
        ("sys.platform == 'darwin'", "linux-x86_64", "3.11", False),
        ("platform.machine() in ('aarch64', 'arm64')", "linux-aarch64", "3.11", True),
        ("platform.system() != 'Linux' or os.name == 'nt'", "linux-x86_64", "3.11", False),
        ("sys.version_info >= (3, 12)", "linux-x86_64", "3.12", True),
        ("sys.version_info[:2] >= (3, 12)", "linux-x86_64", "3.11", False),
        ("not sys.version_info.minor < 12", "linux-x86_64", "3.9", False),
    ],
)
def test_branches_are_judged_for_the_target(user, test, platform, python, taken):
    main = f"import os, platform, sys\nif {test}:\n    import yes\nelse:\n    import no\ndef run(): pass"
    manifest = user.write({"main.py": main, "yes.py": "", "no.py": ""}).manifest(
        platform=platform, python=python
    )
    assert paths(manifest) == {"main.py", "yes.py" if taken else "no.py"}


def test_the_standard_library_is_the_targets(user):
    user.write({"main.py": "import tomllib\ndef run(): pass"})
    assert user.manifest(python="3.11").requirements == ()
    with pytest.raises(BundleError, match="imports 'tomllib'"):
        user.build(python="3.10")


def test_syntax_newer_than_our_own_python_is_read(user, tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(make_venv(tmp_path / "new", python=find_python("3.12"))))
    user.write(
        {"main.py": "type Size = int\ndef run[T](x: T = 1):\n    import helper", "helper.py": ""}
    )
    assert paths(user.manifest()) == {"main.py", "helper.py"}


def test_an_edit_is_seen_through_the_cache(user):
    user.write({"main.py": "import a\ndef run(): pass", "a.py": "import b", "b.py": "", "c.py": ""})
    assert "b.py" in paths(user.manifest())
    assert paths(user.write({"a.py": "import c"}).manifest()) == {"main.py", "a.py", "c.py"}


def test_a_string_that_names_a_module_counts_once_something_imports_by_name(user):
    user.write({"pkg/__init__.py": "", "pkg/plug.py": "", "pkg/0-odd.py": ""})
    naming = "DEFAULT = 'pkg.plug.Class'\ndef run(name=None):\n    "
    assert paths(user.write({"main.py": naming + "pass"}).manifest()) == {"main.py"}
    assert "pkg/plug.py" in paths(user.write({"main.py": naming + "__import__(name)"}).manifest())
    assert "pkg/0-odd.py" in paths(
        user.write({"main.py": naming + "__import__(f'pkg.{name}')"}).manifest()
    )


@pytest.mark.parametrize(
    "body",
    [
        "import runpy; return runpy.run_path('tools/job.v2.py')['yaml'].__name__",
        "import importlib.util as u; return u.find_spec('yaml').name",
        "import logging.config as c; c.dictConfig({'version': 1, 'filters': {'a': {'()': 'tools.hook.F'}}}); return 'yaml'",
    ],
)
def test_code_that_is_loaded_with_no_import_statement(user, body):
    user.write(
        {
            "main.py": f"def run():\n    {body}",
            "tools/job.v2.py": "import yaml",
            "tools/hook.py": "import yaml\nclass F: pass",
        }
    )
    assert user.result("main:run") == "yaml"


@pytest.mark.parametrize(
    "guard",
    [
        "if importlib.util.find_spec('absent'):\n        ",
        "if sys.platform != 'win32':\n        return\n    ",
    ],
)
def test_a_guarded_import_does_not_warn(user, guard):
    assert (
        codes(
            user.write(
                {"main.py": f"import importlib.util, sys\ndef run():\n    {guard}import absent"}
            ).manifest()
        )
        == []
    )


def test_a_source_file_is_never_overwritten_by_the_bundle(user):
    with pytest.raises(BundleError, match="is no bundle"):
        user.write({"main.py": "def run(): pass"}).build(output="main.py")
    assert (user.folder / "main.py").read_text() == "def run(): pass"


def test_a_platform_flag_makes_the_bundle_that_platforms(user):
    main = "import sys\nIS_LINUX = sys.platform == 'linux'\nif IS_LINUX:\n    import x\ndef run(): return x.N"
    user.write({"main.py": main, "x.py": "N = 1"}).build(
        platform="macos-aarch64", output="b.tar.gz"
    )
    assert "is pinned for macos-aarch64" in user.refused("run", "b.tar.gz")
    assert user.write({"main.py": main.replace("== 'linux'", "!= 'win32'")}).manifest().portable


def test_a_module_that_hides_a_standard_one_is_the_one_that_runs(user):
    user.write({"main.py": "import signal\ndef run(): return signal.RATE", "signal.py": "RATE = 8"})
    assert user.result("main:run") == user.directly() == 8


@pytest.mark.parametrize("line", ["import fast", "from pkg import fast", "import pkg.fast"])
def test_a_cython_module_that_is_not_built_is_named(user, line):
    user.write({"main.py": line, "fast.pyx": "", "pkg/__init__.py": "", "pkg/fast.pyx": ""})
    assert "fast.pyx is not built here" in user.refused("build", "main.py")
