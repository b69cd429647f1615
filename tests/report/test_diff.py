import json
from dataclasses import fields, replace

import pytest
from markdown_it import MarkdownIt

from bundle_runner.formats.manifest import Manifest, Notice, Pin, Runtime
from bundle_runner.frozen import frozen
from bundler.contents.reader import BundleFile
from bundler.report.diff import as_markdown, as_text
from bundler.report.manifest_diff import compare_bundles
from tests.support import HOSTILE


@pytest.fixture
def user(user):
    user.write(
        {"main.py": "import old\ndef run(x=0): return 1\n", "old.py": "", "new.py": "import yaml"}
    )
    user.build(output="a.tar.gz", kwargs={"x": list(range(100))})
    return user


def test_equal_bundles_exit_with_0(user):
    assert "the same" in user.bundle("diff", "a.tar.gz", "a.tar.gz").stdout


def test_files_pins_python_and_arguments(user):
    user.write({"main.py": "import new\ndef run(x=0): return 1\n"}).build(
        output="b.tar.gz", kwargs={"x": 2}
    )
    difference = user.json("diff", "a.tar.gz", "b.tar.gz", expect=1)
    assert difference["rebuilds_venv"]
    assert [(c["section"], c["kind"], c["name"]) for c in difference["changes"]] == [
        ("files", "changed", "main.py"),
        ("files", "added", "new.py"),
        ("files", "removed", "old.py"),
        ("pins", "added", "PyYAML"),
        ("arguments", "changed", "x"),
    ]
    assert (
        "-import old\n+import new"
        in user.bundle("diff", "a.tar.gz", "b.tar.gz", "-u", expect=1).stdout
    )
    user.write({"old.py": "def run(): pass"}).build("old:run", output="c.tar.gz", python="3.9")
    assert "→ 3.9" in user.bundle("diff", "a.tar.gz", "c.tar.gz", expect=1).stdout


def test_a_change_that_the_summary_hides_still_shows_and_keeps_the_venv(user):
    user.build(output="b.tar.gz", kwargs={"x": [*range(99), 0]})
    text = user.bundle("diff", "a.tar.gz", "b.tar.gz", expect=1).stdout
    assert "pickled values" in text
    assert "reused" in text


def test_one_changed_argument_does_not_hide_another(user):
    user.write({"main.py": "def run(x, y): pass"})
    for name, last in (("a", 1), ("b", 2)):
        user.build(output=f"{name}.tar.gz", kwargs={"x": [*range(99), last], "y": last})
    assert listed(*(BundleFile.open(user.folder / f"{name}.tar.gz") for name in "ab")) == [
        ("changed", "y"),
        ("changed", "pickled values"),
    ]


def listed(old, new):
    return [(change.kind, change.name) for change in compare_bundles(old, new).changes]


def altered(bundle, **changes):
    manifest, raw = replace(bundle.manifest, **changes).sealed()
    return replace(bundle, manifest=manifest, raw_manifest=raw)


def test_rays_pins_hide_none_of_the_codes(user):
    bundle, yaml = user.build(), Pin("PyYAML", "6.0.1", direct=False)
    needed = altered(
        bundle, requirements=(replace(yaml, direct=True),), runtime=Runtime(ray=(yaml,))
    )
    dropped = altered(needed, requirements=())
    assert listed(needed, dropped) == [("removed", "PyYAML")]
    assert listed(dropped, needed) == [("added", "PyYAML")]
    newer = altered(dropped, runtime=Runtime(ray=(replace(yaml, version="6.0.2"),)))
    assert listed(needed, newer) == [("removed", "PyYAML"), ("changed", "PyYAML (runner)")]


def test_no_field_hides_behind_another_change(user):
    old = user.build(output="b.tar.gz")
    edited = user.write({"old.py": "# edited"}).build(output="c.tar.gz")
    notes = (Notice("code", "a message"),)
    files = tuple(replace(f, executable=f.path == "src/main.py") for f in edited.manifest.files)
    entry = replace(edited.manifest.entry, decorated=True)
    new = altered(edited, entry=entry, files=files, folders=("out",), uses_ray=True, notes=notes)
    assert listed(old, new) == [
        ("changed", "main.py"),
        ("changed", "entry.decorated"),
        ("added", "folders"),
        ("changed", "uses_ray"),
        ("changed", "old.py"),
    ]
    for show in (as_text, as_markdown):
        assert "Also changed in the manifest: notes." in show(compare_bundles(old, new))
    assert listed(old, altered(old, notes=notes)) == [("added", "notes")]


def test_a_new_field_is_listed_whether_or_not_this_version_knows_it(user):
    @frozen
    class Later(Manifest):
        later: tuple[str, ...] = ()

    def knowing(bundle, **more):
        values = {field.name: getattr(bundle.manifest, field.name) for field in fields(Manifest)}
        return altered(replace(bundle, manifest=Later(**values)), **more)

    old = user.build(output="b.tar.gz")
    new = user.write({"old.py": "# edited"}).build(output="c.tar.gz")
    expected = [("added", "later"), ("changed", "old.py")]
    assert listed(knowing(old), knowing(new, later=("x",))) == expected
    raw = json.dumps({**json.loads(new.raw_manifest), "later": ["x"]}).encode()
    assert listed(old, replace(new, raw_manifest=raw)) == expected


def test_names_and_lines_stay_text_in_markdown(user):
    user.write({f"odd/{HOSTILE}": "```\n<script>\n````", "odd/a\\|b": ""}).build(
        output="b.tar.gz", include=("odd",)
    )
    markdown = user.bundle("diff", "a.tar.gz", "b.tar.gz", "--markdown", "-u", expect=1).stdout
    html = MarkdownIt("commonmark").enable("table").render(markdown)
    assert (
        "<code>odd/&lt;img src=x onerror=alert(1)&gt;\\x1b[2J|`x`\\n.txt</code></td>\n<td>added</td>"
        in html
    )
    assert html.count("<td>added</td>") == 2
    assert "<img" not in html
    assert "<script" not in html
