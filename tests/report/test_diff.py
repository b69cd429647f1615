import pytest
from markdown_it import MarkdownIt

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
