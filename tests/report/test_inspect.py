import json
import pickle
import sys
from collections import OrderedDict, deque
from io import BytesIO

import jsonschema
import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packaging.pylock import Pylock

from bundler.config.files import read_toml
from bundler.report.check import COMPUTED, names_in_pickle
from tests.support import CHECKOUT, HOSTILE


@pytest.fixture
def file(user):
    user.copy("branches").write({"accelerated.py": "import dateutil, pandas\nopen('absent.csv')"})
    return user.build(output="b.tar.gz", kwargs={"frame": [1, "a"]}).path


def test_the_screen_shows_each_part(user, file):
    screen = user.bundle("inspect", file).stdout
    assert screen.startswith('main:run(frame: "pandas.DataFrame | None" = None)\nPython 3.')
    for expected in (
        "frame = [1, 'a']",
        "on_posix.py",
        "PyYAML==",
        "transitive  numpy==",
        "[missing-file]",
    ):
        assert expected in screen


def test_the_json_follows_the_published_schema(user, file):
    schema = json.loads((CHECKOUT / "docs/inspect.schema.json").read_text())
    for part in (schema, *schema["$defs"].values()):
        part["additionalProperties"] = False  # So that a new field must be published too.
    document = user.json("inspect", file)
    jsonschema.validate(document, schema)
    assert (
        document["notes"][0].items()
        >= {"code": "missing-file", "file": "accelerated.py", "line": 2}.items()
    )


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        (
            "numpy",
            [
                ("module:main", None),
                ("module:accelerated", 17),
                ("dist:pandas", 1),
                ("dist:numpy", None),
            ],
        ),
        ("yaml", [("module:main", None), ("dist:pyyaml", 13)]),
        ("PyYAML", [("module:main", None), ("dist:pyyaml", 13)]),
        ("on_posix.py", [("module:on_posix", 25)]),
    ],
)
def test_why_gives_the_chain(user, file, name, steps):
    answer = user.json("inspect", file, "--why", name)
    assert answer["included"]
    assert [(edge["target"], edge["line"]) for edge in answer["chain"]] == steps


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("on_windows.py", "main.py:23: `sys.platform.startswith('win')` is False"),
        ("not_installed_anywhere", "it is optional"),
    ],
)
def test_why_explains_what_is_left_out(user, file, name, expected):
    assert expected in user.bundle("inspect", file, "--why", name).stdout


def test_why_suggests_the_nearest_name(user, file):
    assert "did you mean 'numpy'?" in user.refused("inspect", file, "--why", "numby")


def test_the_sbom_is_valid_cyclonedx(user, file):
    text = user.bundle("inspect", file, "--sbom").stdout
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    sbom = json.loads(text)
    assert any(
        component.get("purl", "").startswith("pkg:pypi/pyyaml@") for component in sbom["components"]
    )
    assert "dist:numpy" in next(
        d["dependsOn"] for d in sbom["dependencies"] if d["ref"] == "dist:pandas"
    )


def test_the_pins_export_as_a_valid_pylock(user, file):
    user.bundle("inspect", file, "--pylock", "out/pylock.toml")
    lock = Pylock.from_dict(read_toml(user.folder / "out/pylock.toml"))
    pinned = {
        (pin["name"].lower().replace("_", "-"), pin["version"])
        for pin in user.json("inspect", file)["requirements"]
    }
    assert {(package.name, str(package.version)) for package in lock.packages} == pinned


def test_no_view_imports_or_unpickles_anything(user):
    user.write(
        {
            "main.py": "open('imported', 'w')\ndef run(x): pass",
            "pyproject.toml": "[tool.bundle.check]\npickle_classes = ['*']",
            "make.py": """
                import os, bundler
                class Trap:
                    def __reduce__(self): return os.mkdir, ("unpickled",)
                bundler.build("main:run", [Trap()], output="b.tar.gz")
            """,
        }
    )
    user.execute([sys.executable, "make.py"])
    assert "posix.mkdir" in user.bundle("inspect", "b.tar.gz").stdout
    for command in (
        ["inspect", "--html", "x.html", "--sbom"],
        ["check"],
        ["diff", "-u", "b.tar.gz"],
    ):
        user.bundle(*command, "b.tar.gz")
    assert not {"imported", "unpickled"} & {path.name for path in user.folder.iterdir()}


def test_names_stay_text_in_the_terminal(user):
    user.write({"main.py": "def run(): pass", f"odd/{HOSTILE}": ""}).build(
        include=("odd",), output="b.tar.gz"
    )
    for flags in ([], ["--why", f"odd/{HOSTILE}"]):
        assert "\\x1b[2J|`x`\\n.txt" in user.bundle("inspect", "b.tar.gz", *flags).stdout


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickles_names_are_read_from_its_opcodes(protocol):
    data = pickle.dumps(["collections", OrderedDict(), deque()], protocol)
    assert names_in_pickle(BytesIO(data)) == {"collections.OrderedDict", "collections.deque"}
    disguised = b"\x80\x04\x8c\x02os\x8c\x06system\x8c\x01a\x8c\x01b00\x93."
    assert names_in_pickle(BytesIO(disguised)) == {COMPUTED}
