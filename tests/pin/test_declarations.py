"""A source or a version that a project declares is followed or refused, with nothing installed."""

import subprocess

import pytest

from bundler import BundleError
from tests.support.indexes import PASSWORD
from tests.support.packages import make_source_folder, make_wheel, run_uv
from tests.support.user import pins

pytestmark = pytest.mark.own_root

MAIN = {"main.py": "import lab\ndef run(): return lab.WHOSE"}
PROJECT = "[project]\nname = 'p'\nversion = '0'\n"
DEPENDS = f"{PROJECT}dependencies = ['lab']\n"
POETRY = "[tool.poetry.dependencies]\npython = '^3.9'\n"
LOCKED = "[[package]]\nname = 'lab'\nversion = '1.0'\n"


def script_block(*lines):
    return "".join(f"# {line}\n" for line in ("/// script", *lines, "///")) + MAIN["main.py"]


# REPO is a repository whose first commit, FIRST, has the tag v1. WHEEL is a file of the INDEX.
OTHER_SOURCES = {
    "uv git": {"pyproject.toml": DEPENDS + "[tool.uv.sources]\nlab = { git = 'REPO', tag = 'v1' }"},
    "uv url": {"pyproject.toml": DEPENDS + "[tool.uv.sources]\nlab = { url = 'WHEEL' }"},
    "uv path": {
        "pyproject.toml": DEPENDS
        + "[tool.uv.sources]\nlab = { path = '../private/lab/lab-1.0-py3-none-any.whl' }"
    },
    "uv index": {"pyproject.toml": DEPENDS + "[[tool.uv.index]]\nurl = 'INDEX'"},
    "uv flat": {
        "pyproject.toml": DEPENDS
        + "[tool.uv.sources]\nlab = { index = 'x' }\n[[tool.uv.index]]\nname = 'x'\nurl = 'INDEX/lab/'\nformat = 'flat'\nexplicit = true"
    },
    "uv.toml": {"pyproject.toml": DEPENDS, "uv.toml": "extra-index-url = ['INDEX']"},
    "uv.lock": {
        "pyproject.toml": DEPENDS + "[tool.uv.sources]\nlab = { git = 'REPO' }",
        "uv.lock": LOCKED + "source = { git = 'REPO?branch=main#FIRST' }",
    },
    "poetry git": {"pyproject.toml": POETRY + "lab = { git = 'REPO', rev = 'v1' }"},
    "poetry.lock": {
        "pyproject.toml": POETRY + "lab = '*'",
        "poetry.lock": LOCKED
        + "[package.source]\ntype = 'git'\nurl = 'REPO'\nresolved_reference = 'FIRST'",
    },
    "pdm.lock": {
        "pyproject.toml": DEPENDS,
        "pdm.lock": LOCKED + "git = 'REPO'\nrevision = 'FIRST'",
    },
    "pylock.toml": {
        "pyproject.toml": DEPENDS,
        "pylock.toml": LOCKED.replace("package", "packages") + "wheels = [{ url = 'WHEEL' }]",
    },
    "poetry source": {
        "pyproject.toml": POETRY
        + "lab = '*'\n[[tool.poetry.source]]\nname = 'x'\nurl = 'INDEX'\n"
        + "[[tool.poetry.source]]\nname = 'PyPI'\npriority = 'supplemental'"
    },
    "pip extra index": {"requirements.txt": "--pre --extra-index-url INDEX\nlab"},
    "pip egg": {"requirements.txt": "-e git+REPO@v1#egg=lab"},
    "pip bare repository": {"requirements.txt": "git+REPO@v1"},
    "pip bare wheel": {"requirements.txt": "WHEEL"},
    "pip constraint": {"requirements.txt": "-c more/c.txt\nlab", "more/c.txt": "lab @ WHEEL"},
    "pip beside a pyproject": {"pyproject.toml": DEPENDS, "requirements.txt": "lab @ WHEEL"},
    "script": {
        "main.py": script_block(
            "dependencies = ['lab']", "[tool.uv.sources]", "lab = { url = 'WHEEL' }"
        )
    },
    "script's lock": {
        "main.py": script_block("dependencies = ['lab']"),
        "main.py.lock": LOCKED + "source = { url = 'WHEEL' }",
    },
}


@pytest.fixture
def declare(user, install, indexes, tmp_path):
    install()
    repository = make_source_folder(tmp_path / "repository", "lab", {"lab.py": "WHOSE = 'private'"})
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "-m", "first"], ["tag", "v1"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    first = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    (repository / "lab.py").write_text("WHOSE = 'later'")
    subprocess.run([*git, "commit", "-am", "later"], check=True, capture_output=True)
    index = indexes[1].url
    words = {"REPO": repository.as_uri(), "FIRST": first, "INDEX": index}
    words["WHEEL"] = f"{index}/lab/lab-1.0-py3-none-any.whl"

    def write(files):
        for word, meaning in words.items():
            files = {name: text.replace(word, meaning) for name, text in files.items()}
        return user.write(MAIN | files)

    return write


@pytest.mark.parametrize("form", OTHER_SOURCES)
def test_the_default_index_never_hears_of_a_package_with_another_source(
    declare, indexes, tmp_path, form
):
    user = declare(OTHER_SOURCES[form])
    bundle = user.build(output="b.tar.gz")
    assert user.result("b.tar.gz") == "private"
    assert not any("lab" in path for path in indexes[0].asked)
    assert str(tmp_path).encode() not in bundle.raw_manifest


@pytest.mark.parametrize("form", ["uv url", "uv.lock", "pip constraint"])
def test_a_source_counts_for_a_package_that_only_another_needs(declare, indexes, form):
    make_wheel(
        indexes[0].folder / "app", "app", files={"app.py": "from lab import *"}, requires=["lab"]
    )
    files = {
        name: text.replace("['lab']", "['app', 'lab']")
        for name, text in OTHER_SOURCES[form].items()
    }
    files = (
        {"requirements.txt": "app"} | files
        if "pip" not in form
        else files | {"requirements.txt": "-c more/c.txt\napp"}
    )
    user = declare(files | {"main.py": "import app\ndef run(): return app.WHOSE"})
    assert user.result("main:run") == "private"
    assert not any("lab" in path for path in indexes[0].asked)


def test_a_declared_package_with_its_own_index_that_only_another_needs(declare, indexes):
    make_wheel(
        indexes[0].folder / "app", "app", files={"app.py": "from lab import *"}, requires=["lab"]
    )
    sources = "[tool.uv.sources]\nlab = { index = 'x' }\n[[tool.uv.index]]\nname = 'x'\nurl = 'INDEX'\nexplicit = true"
    files = {"pyproject.toml": f"{PROJECT}dependencies = ['app', 'lab']\n{sources}"}
    assert (
        declare(files | {"main.py": "import app\ndef run(): return app.WHOSE"}).result("main:run")
        == "private"
    )
    assert not any("lab" in path for path in indexes[0].asked)


def test_pips_own_index_replaces_the_default_one(declare, indexes):
    public, private = indexes
    user = declare({"requirements.txt": "--index-url INDEX\nlab"})
    assert "requirements.txt:2 has lab" in user.refused("build", "main:run")  # It lacks helper.
    make_wheel(private.folder / "helper", "helper")
    assert user.result("main:run") == "private"
    assert not any("lab" in path or "helper" in path for path in public.asked)


@pytest.mark.parametrize(
    "option", ["--extra-index-url INDEX", "-f INDEX/lab/", "--find-links ../private/lab"]
)
@pytest.mark.parametrize("is_installed", [False, True])
def test_a_package_stays_with_the_place_where_it_was_found(
    declare, indexes, tmp_path, option, is_installed
):
    public, private = indexes
    make_wheel(private.folder / "lab", "lab", "1.0+pt21cu118", {"lab.py": "WHOSE = 'cuda'"})
    user = declare({"requirements.txt": f"{option}\nlab==1.0+pt21cu118"})
    if is_installed:
        run_uv(
            "pip",
            "install",
            "--python",
            tmp_path / "venv",
            "--no-index",
            "-f",
            private.folder / "lab",
            "lab",
        )
    user.build(output="b.tar.gz")
    public.asked.clear()
    assert user.result("b.tar.gz") == "cuda"
    assert not any("lab" in path for path in public.asked)
    if is_installed:
        assert user.result("main:run", "--wheels") == "cuda"


def test_an_installed_package_of_an_extra_index_is_not_taken_from_the_default_one(
    declare, indexes, tmp_path
):
    public, private = indexes
    links = ["-f", private.folder / "lab", "-f", public.folder / "helper"]
    run_uv("pip", "install", "--python", tmp_path / "venv", "--no-index", *links, "lab")
    private.is_locked = True
    locked = private.url.replace("//", "//me:${TOKEN}@")
    user = declare({"requirements.txt": f"--extra-index-url {locked}\nlab"})
    assert "requirements.txt:1" in user.refused("run", "main:run")
    user.write({".env": f"TOKEN={PASSWORD.replace('/', '%2F').replace('@', '%40')}"})
    assert user.result("main:run") == "private"
    assert not any("lab" in path for path in public.asked)
    assert subprocess.run(["grep", "-rqF", "s3cret", tmp_path / "home"]).returncode == 1


@pytest.mark.parametrize(
    "option", ["--extra-index-url INDEX/${TOKEN}", "-f INDEX/lab/?token=${TOKEN}"]
)
def test_a_token_in_an_indexs_address_stays_here(declare, indexes, tmp_path, monkeypatch, option):
    (indexes[1].folder / "hunter2pw").symlink_to(".")
    monkeypatch.setenv("TOKEN", "hunter2pw")
    user = declare({"requirements.txt": f"{option}\nlab==1.0+own"})
    assert "hunter2pw" not in user.refused("build", "main:run")
    make_wheel(indexes[1].folder / "lab", "lab", "1.0+own", {"lab.py": "WHOSE = 'private'"})
    assert user.result("main:run") == "private"
    # Only the resolver's answers, in the laptop's private cache, have the address.
    search = ["grep", "-rqF", "--exclude-dir=locks", "hunter2pw", tmp_path / "home"]
    assert subprocess.run(search).returncode == 1


def test_a_short_token_stays_here_too(declare, indexes, monkeypatch):
    (indexes[1].folder / "q7zx").symlink_to(".")
    monkeypatch.setenv("TOKEN", "q7zx")
    user = declare({"requirements.txt": "--extra-index-url INDEX/${TOKEN}\nlab"})
    assert b"q7zx" not in user.build(output="b.tar.gz").raw_manifest
    assert user.result("b.tar.gz") == "private"


def test_a_declared_package_that_a_library_names_as_an_extra_is_pinned(user, install, index):
    tries = "try:\n    from speed import SCORE\nexcept ImportError:\n    SCORE = 25"
    make_wheel(index, "fuzz", files={"fuzz.py": tries}, requires=["speed; extra == 'quick'"])
    make_wheel(index, "speed", files={"speed.py": "SCORE = 50"})
    install()
    user.write({"main.py": "import fuzz\ndef run(): return fuzz.SCORE"})
    assert user.write({"requirements.txt": "fuzz\nspeed"}).result("main:run") == 50
    assert user.write({"requirements.txt": "fuzz"}).result("main:run") == 25


def test_an_index_in_a_file_that_uv_run_names_is_refused(declare):
    user = declare({"go.py": "", "more.txt": "--index-url INDEX\nlab"})
    with pytest.raises(BundleError, match="more than plain requirements"):
        user.command_manifest("uv", "run", "--with-requirements", "more.txt", "go.py")


def test_scope_all_takes_every_declared_requirement(declare, indexes):
    make_wheel(indexes[0].folder / "unused", "unused")
    user = declare({"requirements.txt": "lab\nunused"})
    assert ["unused" in pins(user.manifest(scope=s)) for s in (None, "all")] == [False, True]


def test_a_url_with_a_password_is_fetched_here(declare, indexes, tmp_path):
    indexes[1].is_locked = True
    url = indexes[1].url.replace("//", "//me:s3cret%2Fp%40ss@") + "/lab/lab-1.0-py3-none-any.whl"
    assert declare({"requirements.txt": f"lab @ {url}"}).result("main:run") == "private"
    assert subprocess.run(["grep", "-rqF", "s3cret", tmp_path / "home"]).returncode == 1


@pytest.mark.parametrize(
    "files",
    [
        {
            "pyproject.toml": POETRY
            + "lab = '^1.0'\nhelper = { version = '~1.0', python = '>=3.9' }"
        },
        {"pyproject.toml": f"{PROJECT}dependencies = ['lab<2', 'helper<2']"},
        {"pyproject.toml": DEPENDS + "[tool.uv]\nconstraint-dependencies = ['lab<2', 'helper<2']"},
        {
            "pyproject.toml": DEPENDS
            + "[tool.uv]\noverride-dependencies = ['lab==1.0', 'helper==1.0']"
        },
        {"requirements.txt": "-c c.txt\nlab", "c.txt": "lab<2\nhelper<2"},
        {"requirements.txt": "lab<2\nunused"},
        {"pyproject.toml": POETRY + "lab = '~0.9 || ~1.0'\nhelper = '0.5 || 1.0'"},
        {"pyproject.toml": DEPENDS, "requirements.txt": "-e .\nlab<2\nhelper<2"},
        {
            "pyproject.toml": f"{PROJECT}dependencies = ['lab<2']\n"
            "[dependency-groups]\ndev = ['helper<2']"
        },
        {"requirements.txt": "lab==1.0\nhelper<2\nother @ file:///croot/other_16661/work"},
        {
            "main.py": script_block(
                "dependencies = ['lab']",
                "[tool.uv]",
                "constraint-dependencies = ['lab<2', 'helper<2']",
            )
        },
    ],
)
def test_declared_versions_hold_also_for_what_the_code_does_not_import(declare, indexes, files):
    folder = indexes[0].folder
    make_wheel(folder / "lab", "lab", "2.0", {"lab.py": ""}, requires=["helper"])
    make_wheel(folder / "helper", "helper", "2.0")
    make_wheel(folder / "unused", "unused", requires=["helper<2"])
    assert pins(declare(files).manifest()) == {"lab": "1.0", "helper": "1.0"}


def test_a_locked_version_that_cannot_be_had_is_refused_until_the_user_chooses(declare):
    user = declare({"pyproject.toml": DEPENDS, "uv.lock": LOCKED.replace("1.0", "0.9")})
    assert "uv.lock has lab==0.9" in user.refused("build", "main:run")
    assert user.result("main:run", "--require", "lab==1.0") == "public"


@pytest.mark.parametrize(
    "line", ["--user", "-r absent.txt", "lab=1.0=py311_0", "-i ${UNSET}", "./absent"]
)
def test_a_line_that_pip_cannot_read_is_refused_unless_all_is_installed(
    declare, index, tmp_path, line
):
    user = declare({"requirements.txt": f"lab\n{line}"})
    assert "requirements.txt:2" in user.refused("build", "main:run")
    if "-i" not in line:
        make_wheel(index, "lab")
        run_uv("pip", "install", "--python", tmp_path / "venv", "--no-index", "-f", index, "lab")
        assert pins(user.manifest()) == {"lab": "1.0"}


def test_a_scripts_python_is_refused_with_one_that_would_do(declare):
    user = declare(
        {"main.py": script_block("requires-python = '>=3.9,<3.10'", "dependencies = ['lab']")}
    )
    assert "build with --python 3.9" in user.refused("build", "main:run")
    assert user.manifest(python="3.9").python == "3.9"


def test_pixis_own_tables_are_left_to_pixi(declare):
    pixi = "[tool.pixi.pypi-dependencies]\nlab = { git = 'REPO' }"
    with pytest.raises(BundleError, match="pixi lock"):
        declare({"pyproject.toml": DEPENDS + pixi}).build()


@pytest.mark.parametrize("is_installed", [False, True])
def test_an_extra_that_is_asked_for_is_installed_or_refused(user, install, index, is_installed):
    make_wheel(index, "lib", requires=["socks; extra == 'proxy'"])
    make_wheel(index, "socks")
    install(*["lib"] * is_installed)
    user.write({"main.py": "import lib\ndef run(): pass"})
    assert pins(user.manifest(require=("lib[proxy]",))) == {"lib": "1.0", "socks": "1.0"}
    assert "has no extra 'proxi'" in user.refused("build", "main:run", "--require", "lib[proxi]")


@pytest.mark.parametrize(
    "option",
    ["--extra gpu", "--extra=all", "--all-extras", "--group fast", "--with-requirements more.txt"],
)
def test_uv_run_gets_the_extras_and_groups_that_it_names(user, install, index, option):
    make_wheel(index, "kernels")
    install()
    extras = "[project.optional-dependencies]\ngpu = ['kernels']\nall = ['p[gpu]']\n"
    groups = "[dependency-groups]\nbase = ['kernels']\nfast = [{ include-group = 'base' }]"
    user.write({"pyproject.toml": PROJECT + extras + groups, "go.py": "", "more.txt": "kernels"})
    assert "kernels" in pins(user.command_manifest("uv", "run", *option.split(), "go.py"))
    with pytest.raises(BundleError, match="did you mean 'gpu'"):
        user.command_manifest("uv", "run", "--extra", "gpus", "go.py")


def test_a_direct_dependency_keeps_its_version_or_is_refused(user, install, index):
    make_wheel(index, "lib", requires=["base"])
    newest = make_wheel(index, "base", "2.0")
    install("lib")
    newest.unlink()
    make_wheel(index, "base", "1.0")
    user.write({"main.py": "import lib\ndef run(): pass"})
    assert pins(user.manifest(platform="linux-aarch64"))["base"] == "1.0"
    user.write({"pyproject.toml": f"{PROJECT}dependencies = ['lib', 'base']"})
    assert "--require NAME==VERSION" in user.refused(
        "build", "main:run", "--platform", "linux-aarch64"
    )
    assert pins(user.manifest(platform="linux-aarch64", require=("base==1.0",)))["base"] == "1.0"


def test_a_macs_wheels_may_need_macos_14(user, install, index):
    make_wheel(index, "lib", "1.0", tag="py3-none-macosx_11_0_arm64")
    make_wheel(index, "lib", "2.0", tag="py3-none-macosx_14_0_arm64")
    install()
    user.write({"main.py": "def run(): pass"})
    assert pins(user.manifest(platform="macos-aarch64", require=("lib",))) == {"lib": "2.0"}


def test_a_library_may_choose_its_own_dill(user, install, index):
    make_wheel(index, "dill", "0.3.8")
    make_wheel(index, "datasets", requires=["dill<0.4"])
    install()
    manifest = user.write({"main.py": "def run(): pass"}).manifest(require=("datasets",))
    assert [pin.spec for pin in manifest.runtime.always] == ["dill==0.3.8"]
