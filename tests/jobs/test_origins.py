"""Every result knows what made it, and many jobs can be handled at once."""

import os

import pytest

from tests.support.user import User, eventually

pytestmark = pytest.mark.own_root

MAIN = """
    import os
    def run(lr=0.1, note="", depth=2):
        if lr < 0:
            raise ValueError("negative")
        return {"loss": lr * depth}
    def write():
        os.makedirs("plots")
        for name in ("plots/a.png", "table.csv", "run.sh"):
            open(name, "w").write(name)
        os.chmod("run.sh", 0o755)
        os.symlink(os.path.abspath("plots/a.png"), "best.png")
        os.symlink("plots", "latest")
        os.symlink("/etc", "outside")
"""


@pytest.fixture
def project(user):
    return user.write({"main.py": MAIN})


def run(user, *flags, expect=0):
    return user.json("run", "main:run", *flags, expect=expect)["job"]


def test_a_job_records_its_arguments_resources_and_commit(project):
    note = "a long note " * 20
    first = run(project.commit(), "--arg", f"note={note}", "--name", "first", "--time", "5m")
    head = project.execute(["git", "rev-parse", "HEAD"]).stdout.strip()
    second = run(project.write({"main.py": MAIN + "\n"}), "--arg", "lr=0.5")
    newer, older = project.json("jobs")["jobs"]
    assert (older["arguments"], older["name"]) == ({"note": repr(note)}, "first")
    assert (older["commit"], older["dirty"], newer["dirty"]) == (head, False, True)
    assert older["resources"] == {"name": "first", "time": "5m"}
    shown = project.bundle("status", first).stdout
    assert all(text in shown for text in (note, head, "--time 5m", older["bundle"]))
    assert f"{head}+dirty" in project.bundle("status", second).stdout
    script = "import bundler\nprint([j.origin['name'] for j in bundler.Job.find(name='f*')])"
    assert project.script(script).stdout == "['first']\n"


def test_the_list_and_the_table_show_what_tells_jobs_apart(project):
    ids = [run(project, "--arg", f"lr={lr}", "--arg", "depth=2") for lr in (0.5, 0.25)]
    failed = run(project, "--arg", "lr=-1", "--arg", "depth=2", expect=1)
    lines = project.bundle("jobs").stdout.splitlines()[1:]
    assert [line.split("main:run ")[1] for line in lines] == ["lr=-1.0", "lr=0.25", "lr=0.5"]
    for flags, expected in (
        (("--state", "failed"), [failed]),
        (("--name", "other*"), []),
        (("--since", "2999-01-01"), []),
        (("--since", "1h", "--here", "--state", "succeeded"), ids[::-1]),
    ):
        assert [job["job"] for job in project.json("jobs", *flags)["jobs"]] == expected
    assert "did you mean 'failed'" in project.refused("jobs", "--state", "faild")
    table = project.bundle("result", *ids, failed, "--sort", "loss", "--csv", expect=1).stdout
    assert table.splitlines() == [
        "job,state,lr,loss,error",
        f"{ids[1]},succeeded,0.25,0.5,",
        f"{ids[0]},succeeded,0.5,1.0,",
        f"{failed},failed,-1.0,,raised ValueError: negative",
    ]
    project.bundle("gc", ids[0], failed)
    assert [job["job"] for job in project.json("jobs")["jobs"]] == [ids[1]]


def test_a_commands_options_tell_its_jobs_apart_and_nothing_is_cut(user):
    user.write({"train.py": ""})
    for seed in (1, 2):
        user.bundle("run", "train.py", "--", "--config", "x" * 60, "--seed", seed)
    assert user.bundle("jobs").stdout.splitlines()[1].endswith("train.py --seed 2")
    assert user.json("jobs")["jobs"][0]["entry"].endswith(f"{'x' * 60} --seed 2")


def test_an_option_that_is_given_again_shows_both_values_in_one_column(user):
    first = user.write({"t.py": ""}).bundle("run", "t.py", "--detach", "--", "--epochs", "3")
    first = first.stdout.strip()
    again = user.bundle("ship", first, "--detach", "--", "--epochs", "6").stdout.strip()
    table = user.bundle("result", first, again, "--csv").stdout.splitlines()
    assert table[1:] == [f"{first},succeeded,3", f'{again},succeeded,"3, 6"']


def test_a_job_stands_for_its_bundle_after_the_code_and_the_caches_have_gone(project):
    project.bundle("build", "main:run", "--arg", "lr=1", "-o", "built.tar.gz")
    old = project.json("run", "built.tar.gz", "--arg", "lr=3", "--cpus", 1)["job"]
    new = run(project.write({"main.py": MAIN.replace("lr * depth", "lr + depth")}))
    project.bundle("gc", "--older-than", "0")
    assert "lr" in project.bundle("inspect", old).stdout
    assert "ok: " in project.bundle("check", old).stdout
    patch = project.bundle("diff", old, new, "-u", expect=1).stdout
    assert '+    return {"loss": lr + depth}' in patch
    assert "1.0 → 3.0" in project.bundle("diff", "built.tar.gz", old, expect=1).stdout
    again = project.bundle("ship", old)
    assert again.stdout == "{'loss': 6.0}\n"
    assert f"bundle ship {old} --cpus 1" in again.stderr
    assert project.result(old, "--arg", "depth=5") == {"loss": 15}
    script = f"import bundler\nprint(bundler.ship(bundler.Job.attach({old!r})).result())"
    assert project.script(script).stdout == "{'loss': 6.0}\n"
    assert "no job 'abc'" in project.refused("inspect", "abc")


def test_pull_keeps_links_and_modes_and_takes_patterns_and_several_jobs(project):
    first, second = (project.json("run", "main:write")["job"] for _ in range(2))
    only = project.json("pull", first, second, "--only", "*.png", "--only", "table.csv")["jobs"]
    assert only[1]["fetched"] == [f"{second}/{n}" for n in ("best.png", "plots/a.png", "table.csv")]
    project.bundle("diff", first, second)  # Folders have those names now.
    assert "bad pattern" in project.refused("pull", first, "--only", "!")
    assert "outside is not fetched" in project.bundle("pull", first).stderr
    links = [os.readlink(project.folder / name) for name in ("best.png", "latest")]
    assert links == ["plots/a.png", "plots"]
    assert os.access(project.folder / "run.sh", os.X_OK)
    assert project.json("pull", first)["fetched"] == []


def test_several_jobs_are_watched_cancelled_and_retried(user, tmp_path):
    gate = ("work:wait_for", "--arg", f"gate={tmp_path}/gate", "--detach")
    ids = [user.copy("jobs").json("run", *gate)["job"] for _ in range(2)]
    assert "still" in user.refused("gc", *ids)
    assert [job["state"] for job in user.json("cancel", *ids)["jobs"]] == ["cancelled"] * 2
    assert user.bundle("retry", *ids, "--detach").stdout.split() == ids
    with user.start("jobs", "--watch") as watching:
        eventually(lambda: "running" in watching.stdout.readline())
        (tmp_path / "gate").touch()
        assert watching.stdout.read().split("JOB")[-1].count("succeeded") == 2


def test_a_bare_ship_says_which_resources_it_drops(project):
    profile = "cluster = 'box'\n# Mine.\n[clusters.box]\nhost = 'local'\nscheduler = 'host'\nroot = '%s'\n[clusters.other]"
    config = "../config/bundle/config.toml"
    project.write({config: profile % (project.folder.parent / "box")})
    project.bundle("ship", "main:run", "--time", "5m", "--name", "b c", "--setenv", "A=1")
    said = project.bundle("ship", "--time", "9m").stderr
    assert "to keep them: bundle ship --time 9m --name 'b c'\n" in said
    assert "variables  A=1" in said
    project.bundle("cluster", "remove", "box")
    assert (project.folder / config).read_text().split() == ["#", "Mine.", "[clusters.other]"]
    assert "preset" in project.refused("cluster", "remove", "curnagl")


def test_with_no_id_pull_takes_this_projects_last_job_to_its_own_paths(user, tmp_path):
    code = "def run(text): open('out.txt', 'w').write(text)"
    user.write({"main.py": code, "pyproject.toml": "", "sub/notes": ""})
    other = User(user.folder / "inner").write({"main.py": code, "pyproject.toml": ""})
    assert "no job has been submitted" in user.refused("pull")
    first = user.json("run", "main:run", "--arg", "text=first", "--cache")["job"]
    assert first in other.refused("pull")
    user.bundle("run", "main:run", "--arg", "text=second")
    user.bundle("run", "main:run", "--arg", "text=first", "--cache")
    other.bundle("run", "main:run", "--arg", "text=other")
    assert f"{first}, this project's last" in User(user.folder / "sub").bundle("pull").stderr
    assert list(user.folder.rglob("out.txt")) == [user.folder / "out.txt"]
    assert (user.folder / "out.txt").read_text() == "first"
