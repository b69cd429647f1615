import json
import sys

import pytest

from bundler.project.secrets import find_secrets

TOKEN = "gh" + "p_" + "a1B2" * 9


def findings(user, policy="", *flags):
    user.write({"pyproject.toml": f"[tool.bundle.check]\n{policy}"})
    done = user.bundle("check", "b.tar.gz", "--json", *flags, expect=None)
    document = json.loads(done.stdout)
    assert done.returncode == (0 if document["ok"] else 1)
    return [(finding["code"], finding["file"], finding["line"]) for finding in document["findings"]]


@pytest.mark.parametrize(
    ("failing", "passing", "code"),
    [
        ("max_size = '1kB'", "max_size = '1MB'", "too-large"),
        ("deny = ['Num*']", "deny = ['torch']", "denied"),
        ("allow = ['attrs']", "allow = ['numpy']", "not-allowed"),
        ("require_hashes = true", "require_hashes = false", "no-hashes"),
        ("python = ['3.9']", f"python = ['3.{sys.version_info.minor}']", "python-version"),
        ("fail_on = ['missing-file']", "fail_on = ['git-ignored']", "missing-file"),
        ("pickle_classes = []", "pickle_classes = ['builtins.*']", "pickle-class"),
    ],
)
def test_each_rule_can_fail_and_pass(user, failing, passing, code):
    user.write({"main.py": "import numpy\ndef run(x): open('absent.csv')"}).build(
        output="b.tar.gz", kwargs={"x": 1j}
    )
    assert [found for found, *_ in findings(user, failing)] == [code]
    assert findings(user, passing) == []


def test_strict_fails_on_any_warning_and_github_gets_annotations(user):
    user.write({"a,b.py": "def run():\n    open('log', 'w'), open('100%.csv')"}).build(
        "a,b.py:run", output="b.tar.gz"
    )
    assert findings(user, "", "--strict") == [("missing-file", "a,b.py", 2)]
    workspace = {"GITHUB_WORKSPACE": str(user.folder.parent)}
    line = user.bundle(
        "check", "b.tar.gz", "--strict", "--github", expect=1, env=workspace
    ).stdout.splitlines()[0]
    assert line.startswith(
        "::error title=missing-file,file=project/a%2Cb.py,line=2::reads 100%25.csv"
    )


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("denny = []", "did you mean 'deny'?"),
        ("fail_on = ['dynamic-imports']", "did you mean"),
        ("max_size = '5'", "not a size"),
    ],
)
def test_a_mistyped_policy_is_refused(user, policy, expected):
    user.write({"main.py": "def run(): pass"}).build(output="b.tar.gz")
    assert expected in user.write({"pyproject.toml": f"[tool.bundle.check]\n{policy}"}).refused(
        "check", "b.tar.gz"
    )


def test_secrets_are_found_in_sources_data_and_arguments_and_never_shown(user):
    user.write(
        {
            "main.py": f"\n\nKEY = {TOKEN!r}\ndef run(**x): open('a.yaml')".encode(),
            "a.yaml": "a: 1\npassword: hunter2hunter2\n",
        }
    )
    user.build(output="b.tar.gz", kwargs={"api_key": "abcd1234efgh"}, include=("main.py",))
    assert findings(user) == [
        ("secret", None, None),
        ("secret", "a.yaml", 2),
        ("secret", "main.py", 3),
    ]
    assert TOKEN not in user.bundle("check", "b.tar.gz", expect=1).stdout
    assert findings(user, "secrets_ignore = ['*.yaml', 'calls/*']") == [("secret", "main.py", 3)]


def test_a_secret_across_two_chunks_is_found_once():
    data = b"x\n" * 1000 + TOKEN.encode() + b"\n"
    assert list(find_secrets([data[:2010], data[2010:], b"y"], True)) == [(1001, "a GitHub token")]


@pytest.mark.parametrize(
    "line",
    [
        "password = os.environ['PASSWORD']",
        "api_key = read_key_v2()",
        "secret: str = ''",
        "f'postgres://{user}:{password}@db'",
        "task-" + "a" * 44,
    ],
)
def test_ordinary_code_is_no_secret(line):
    assert list(find_secrets([f"{line}\n".encode()], True)) == []


def test_imports_loads_the_entry_in_a_clean_venv_and_does_not_call_it(user, tmp_path):
    main = f"import importlib\nimportlib.import_module('ya' 'ml'.strip())\ndef run(): open({str(tmp_path / 'called')!r}, 'w')"
    user.write({"main.py": main}).build(output="b.tar.gz")
    assert findings(user, "", "--imports") == [("import-failed", "main.py", 2)]
    user.build(output="b.tar.gz", require=("pyyaml",))
    assert findings(user, "", "--imports") == []
    assert not (tmp_path / "called").exists()
    assert user.json("jobs") == {"jobs": []}


def test_drift_from_a_snapshot_fails(user):
    user.write({"main.py": "def run(): pass"}).build(output="b.tar.gz")
    user.write(
        {"snapshot.json": user.bundle("inspect", "b.tar.gz", "--json").stdout.encode("utf-16")}
    )
    assert findings(user, "", "--snapshot", "snapshot.json") == []
    user.write({"main.py": "import yaml\ndef run(): pass"}).build(output="b.tar.gz")
    assert findings(user, "", "--snapshot", "snapshot.json") == [
        ("drift", "main.py", None),
        ("drift", None, None),
    ]
    assert "inspect FILE --json" in user.write({"snapshot.json": "{}"}).refused(
        "check", "b.tar.gz", "--snapshot", "snapshot.json"
    )
