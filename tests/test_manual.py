"""The manual's examples run, and its links lead somewhere."""

import re
import shlex

import click
import pytest

from bundler import cli
from bundler.config.project import Project
from bundler.scan.modules.environment import running_environment
from bundler.sweeps.points import points_of
from bundler.sweeps.study import read_study
from tests.cli import reference
from tests.support import CHECKOUT
from tests.support.user import follow_guide

PAGES = [
    CHECKOUT / "README.md",
    CHECKOUT / "CONTRIBUTING.md",
    *sorted(CHECKOUT.glob("docs/**/*.md")),
]


def blocks(*languages):
    pattern = re.compile(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(text, id=f"{page.name}-{n}")
        for page in PAGES
        for n, text in enumerate(pattern.findall(page.read_text()))
    ]


@pytest.mark.parametrize("text", blocks("python"))
def test_python_examples_run(user, text):
    done = user.script(text)
    assert "Warning" not in done.stderr
    assert bool(done.stdout) == bool(re.search(r"^\s*print\(.*\w\(", text, re.MULTILINE))


@pytest.mark.parametrize(
    "text",
    [block for block in blocks("toml") if re.search(r"\[clusters\.[\w-]+\]", block.values[0])],
)
def test_profiles_load(user, text):
    user.write({"../config/bundle/config.toml": text, "main.py": "def run(): pass"})
    for name in set(re.findall(r"^\[clusters\.([\w-]+)", text, re.MULTILINE)):
        assert user.bundle("ship", "main:run", "--cluster", name, "--dry-run").stdout


def test_the_sweep_expands(user):
    [text] = re.findall(
        r"```yaml\n(.*?)```", (CHECKOUT / "docs/reference/sweeps.md").read_text(), re.DOTALL
    )
    project = Project.around(user.copy("examples/sweep").write({"sweep.yaml": text}).folder)
    study = read_study(user.folder / "sweep.yaml", (), project)
    assert len(points_of(study, project, running_environment())) == 7


def test_the_guide_to_scripts_runs(user):
    guide = (CHECKOUT / "docs/guides/training-script.md").read_text()
    user.copy("examples/script").commit()
    for line, shown in re.findall(r"^\$ bundle (.*)\n((?:[^$`].*\n)*)", guide, re.MULTILINE):
        done = user.bundle(*shlex.split(line))
        steady = [
            text for text in shown.splitlines() if re.match(r"note|loss|train|data|  [→t]", text)
        ]
        assert steady
        assert [text for text in steady if text not in done.stderr + done.stdout] == []
    assert (user.folder / "sweep.yaml").read_text() in guide
    assert len(user.json("sweep", "sweep.yaml", "--cluster", "local")["points"]) == 3


def test_the_guide_from_edit_to_result_runs(user):
    said = follow_guide(user.copy("examples/script"), "edit-to-result", curnagl="local")
    assert "nothing has changed since job" in said


def test_the_guide_to_data_sets_runs(user):
    scripts = {
        "prepare.py": "open('prepared', 'w').write(open('raw/a').read())",
        "train.py": "import os; print(os.path.exists('prepared'))",
        "sample.py": "import os; print('sampled', os.path.getsize('prepared'))",
    }
    user.write({**scripts, "raw/a": "this", "data/images/a": ""})
    follow_guide(user, "data-sets", **{"curnagl": "local", " --gpus 1": ""})
    assert user.bundle("logs", "-f").stdout == "sampled 4\n"


def test_the_guide_for_scripts_runs_and_lists_the_keys_of_a_job(user):
    follow_guide(user.copy("examples/script"), "scripts-and-agents", curnagl="local")
    guide = (CHECKOUT / "docs/guides/scripts-and-agents.md").read_text()
    rows = re.findall(r"(?m)^\| (`.*?) \|", guide.partition("## A job's document")[2])
    keys = {key for row in rows for key in re.findall(r"`(\w+)`", row)}
    document = user.json("result", "base")
    assert keys - document.keys() == {"error", "log_tail"}
    assert document["metrics"]


def test_the_page_of_commands_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run python -m tests.cli.reference"


def test_command_lines_parse():
    texts = [block.values[0] for block in blocks("sh", "console")]
    texts += [
        cli._bundle.get_command(click.Context(cli._bundle), name).help for name in cli.COMMANDS
    ]
    lines = re.findall(
        r"^\s*(?:\$ )?bundle (.*)", "\n".join(texts).replace("\\\n", " "), re.MULTILINE
    )
    assert len(lines) > 30
    for line in lines:
        command, words = (
            cli._bundle,
            shlex.split(re.split(r" [>|] (?!.*'$)", line)[0], comments=True),
        )
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        command.make_parser(click.Context(command)).parse_args(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
            ]


def test_bash_completes_commands_flags_clusters_and_jobs(user):
    job = user.write({"main.py": "def run(): pass"}).json("run", "main:run")["job"]
    script = 'eval "$(_BUNDLE_COMPLETE=bash_source bundle)"; COMP_WORDS=(bundle "$@"); COMP_CWORD=$#; _bundle_completion bundle; echo "${COMPREPLY[@]}"'
    for words, expected in (
        (["sw"], "sweep"),
        (["ship", "--ret"], "--retries"),
        (["ship", "--cluster", "cu"], "curnagl"),
        (["logs", job[:2]], job),
    ):
        assert user.execute(["bash", "-c", script, "-", *words]).stdout.strip() == expected
