"""Input of any size or shape is read quickly, or refused. A cap on memory and CPU shows that."""

import glob
import os
import random
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bundler import BundleError
from bundler.project.inventory import globbed
from tests.support.user import paths

# Each case needs a second or so. Without its limit, it would need hours or all the memory.
CAPPED = ["sh", "-c", 'ulimit -t 60; ulimit -v 2000000; exec "$@"', "sh"]
DOUBLING = "".join(f"a{n + 1} = a{n} + a{n}\n" for n in range(40))
LARGE = {
    "a search through two link cycles": ("s.py", "import pathlib\npathlib.Path('data').rglob('*')"),
    "a shell's search through them": ("s.sh", f"cat data/{'*/' * 30}a.csv"),
    "2,000 joined strings": (
        "s.py",
        "x = id(1)\nopen(" + "+".join(["'a/'", "str(x)"] * 1000) + ")",
    ),
    "a string that doubles": ("s.py", f"a0 = 'x/y'\n{DOUBLING}open(a40)"),
    "500 times &&": ("s.sh", " && ".join(["python last.py"] * 500)),
    "a variable that doubles": ("s.sh", "a=x\n" + "a=$a$a\n" * 40 + "cat $a"),
    "an array that doubles": ("s.sh", "a=(x)\n" + 'a+=("${a[@]}")\n' * 40 + 'cat "${a[@]}"'),
    "a function that calls itself": ("s.sh", "f() { " + 'f "$@" "$@"; ' * 12 + "}\nf a"),
    "nested loops": ("s.sh", "for a in 1 2 3 4 5 6; do " * 12 + "true; " + "done; " * 12),
    "a make variable that holds itself": ("Makefile", f"A={'$(A)' * 15000}\nall:\n\techo $(A)"),
}
COMMANDS = {"s.py": ("python", "s.py"), "s.sh": ("bash", "s.sh"), "Makefile": ("make",)}
TOKENS = {
    "s.sh": """python last.py bash s.sh . cd data/*.csv ~ ~nobody "" $a ${a:-x} ${a[@]} "$@" $0 $(
        ) ( ` { } [[ ]] if then fi for a in do done case esac ;; ; && || | ! < > <<EOF EOF f() f a=
        a+= a=( shift exit set -e -m -c $(dirname make srun \\ \0 \udcff * #""",
    "Makefile": """all: all last.py % %.o: : = := ?= += A $(A) ${B} $@ $< $$ $( ) include ; | # \\
        python $(MAKE) -C -f ~nobody \0 \udcff * [""",
}


@pytest.fixture
def project(user):
    user.write({"pyproject.toml": "", "last.py": "", "data/a.csv": "1"})
    for name in ("one", "two"):
        (user.folder / "data" / name).symlink_to(".")
    return user


@pytest.mark.parametrize("case", LARGE)
def test_it_builds_within_a_cap(project, case):
    name, text = LARGE[case]
    project.write({name: f"{text}\n".encode()})
    project.prefix, project.may_fork = CAPPED if sys.platform == "linux" else [], False
    project.bundle("build", "-o", "out.tar.gz", "--", *COMMANDS[name])


def test_what_follows_a_long_loop_is_still_read(project):
    loops = "for a in 1 2 3 4 5 6 7 8; do " * 5 + "echo; " + "done; " * 5
    project.write({"s.sh": f"{loops}\npython last.py"})
    assert "last.py" in paths(project.command_manifest("bash", "s.sh", scope="minimal"))


@pytest.mark.parametrize(
    "text", ["true && " * 1100 + "true", "echo " + "$(echo " * 600 + ")" * 600]
)
def test_a_shell_script_that_nests_too_deeply_is_refused(project, text):
    said = project.write({"s.sh": text}).refused("build", "--", "bash", "s.sh")
    assert "s.sh nests or chains over 1,000 commands" in said


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ("scan.workspace.MOST_MEMBERS", "--include data has over 0 files"),
        ("contents.gathering.MOST_MEMBERS", "there are over 0 files"),
        ("contents.gathering.MOST_UNPACKED_BYTES", "the files hold over"),
        ("contents.gathering.MOST_MANIFEST_BYTES", "listing the files takes over"),
    ],
)
def test_no_bundle_is_built_that_could_not_be_read(project, monkeypatch, limit, said):
    monkeypatch.setattr(f"bundler.{limit}", 0)
    with pytest.raises(BundleError, match=said):
        project.command_manifest("last.py", include=("data",))


def test_links_that_double_the_ways_to_a_folder_are_refused(tmp_path):
    for level in range(40):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / f"{level}/{name}").symlink_to(f"../{level + 1}")
    with pytest.raises(BundleError, match="in over 1,000 ways"):
        list(globbed("0/**/*.csv", tmp_path))


def test_patterns_match_what_pythons_glob_does(tmp_path):
    for name in ("a/a/b.py", "a/.b/a", "a/b.py", ".a/b", "b/[a]", "b.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/a").symlink_to("../a/a")
    parts = st.sampled_from(["a", "b", "*", "**", "*.py", ".*", "?", "[ab]", "[[]a]", ".."])

    @settings(max_examples=300)
    @given(st.lists(parts, min_size=1, max_size=4).filter(lambda each: ".." not in each[::2]))
    def check(pattern):
        pattern = "/".join(pattern)
        expected = set(glob.glob(pattern, root_dir=tmp_path, recursive=True))
        expected = {name for name in expected if (tmp_path / name).exists()}
        assert set(map(Path, globbed(pattern, tmp_path))) == set(map(Path, expected))

    check()


@pytest.mark.parametrize("name", TOKENS)
def test_any_text_builds_or_is_refused_with_a_message(project, name):
    tokens, chance, built = [*TOKENS[name].split(), *["\n", "\n\t"] * 4], random.Random(0), 0
    for _ in range(30):
        text = " ".join(chance.choices(tokens, k=chance.randint(1, 14)))
        project.write({name: os.fsencode(text)})
        with suppress(BundleError):
            built += bool(project.command_manifest(*COMMANDS[name]))
    assert built > 15


def test_a_shell_line_in_python_may_hold_any_character(project):
    project.write({"s.py": "import os\nos.system('python last.py \\ud800')"})
    assert "last.py" in paths(project.command_manifest("s.py", scope="minimal"))


def test_a_shell_script_that_is_too_long_to_read_whole_is_refused(project):
    project.write({"s.sh": f"#{'x' * (1 << 20)}\npython last.py"})
    assert "s.sh is over 1 MiB" in project.refused("build", "--", "bash", "s.sh")
