"""A command is resolved as the shell and Python would, and runs as it does at home."""

import json
import os
import platform
import shutil
import sys

import pytest

from bundler import BundleError
from tests.support.hidden_outputs import CLI_WITH_HIDDEN_OUTPUT
from tests.support.packages import make_wheel, site_packages
from tests.support.user import codes, direct_pins, note_codes, paths

# The script imports its sibling, which imports a library. With --scope minimal, only following
# the command to its end can bring them.
TOOL = {
    "tools/go.py": "if __name__ == '__main__':\n    import greet; print(greet.WORD)",
    "tools/greet.py": "import yaml\nWORD = yaml.safe_load('ok')",
    "unused.py": "",
}
WAYS = {
    "a script": ["python", "tools/go.py"],
    "a script alone": ["tools/go.py"],
    "with options": ["python3", "-u", "-W", "ignore", "-X", "dev", "tools/go.py", "-m", "x"],
    "a module": ["cd tools && python -um go"],
    "inline code": ["env", "PYTHONPATH=tools", "python", "-c", "import greet; print(greet.WORD)"],
    "a here-document": ["cd tools; python - <<EOF\nimport greet; print(greet.WORD)\nEOF"],
    "variables": ['DIR=tools; export PY="python -u"; $PY "${DIR}/${NAME:-go}.py" | cat'],
    "a loop": ["for name in go; do python tools/$name.py; done"],
    "a function": ['start() { python "$@"; }; start tools/go.py'],
    "bash -c": ["bash", "-ec", 'python "$1"', "-", "tools/go.py"],
    "prefixes": ["timeout", "-s", "INT", "60", "nice", "-n", "5", "python", "tools/go.py"],
    "a profiler": ["python", "-m", "cProfile", "-o", "/dev/null", "tools/go.py"],
    "uv run": ["uv", "run", "--python", "3.11", "--frozen", "tools/go.py"],
    "poetry run": ["poetry", "run", "python", "tools/go.py"],
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_starting_a_script(user, way):
    manifest = user.write(TOOL).command_manifest(*WAYS[way], scope="minimal")
    assert {"tools/greet.py"} <= paths(manifest)
    assert "unused.py" not in paths(manifest)
    assert (direct_pins(manifest), codes(manifest)) == ({"PyYAML"}, [])
    assert user.output_of(*WAYS[way], flags=["--scope", "minimal"]) == "ok\n"


def test_shell_scripts_that_find_their_own_folder_and_source_others(user, research_venv):
    script = """
        #!/usr/bin/env bash
        set -euo pipefail
        HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
        source "$HERE/settings.sh"
        cd "$HERE/.."
        source .venv/bin/activate
        OPTIONS=(-u)
        .venv/bin/python "${OPTIONS[@]}" "$SCRIPT" <"in put.txt" >logs/out.txt
        cat logs/out.txt
    """
    user.write({**TOOL, "bin/run": script, "bin/settings.sh": "SCRIPT=tools/go.py"})
    user.write({"in put.txt": "", "logs/old.txt": ""})
    (user.folder / "bin/run").chmod(0o755)
    (user.folder / ".venv").symlink_to(research_venv)
    expected = {"bin/run", "bin/settings.sh", "in put.txt", "tools/go.py", "tools/greet.py"}
    assert paths(user.command_manifest("bin/run", scope="minimal")) == expected
    assert user.output_of("bin/run", flags=["--scope", "minimal"]) == "ok\n"


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --standalone --nproc-per-node 2 tools/go.py",
        "accelerate launch --num_processes 2 tools/go.py --lr 1",
        "python -m torch.distributed.run --nnodes=1 tools/go.py",
        "cd tools; torchrun -m --nproc-per-node=2 go",
        "mpiexec -n 2 -x A python tools/go.py",
    ],
)
def test_what_a_launcher_starts_is_sure_to_run(user, install, index, launcher):
    scripts = "[console_scripts]\ntorchrun = torch:main\naccelerate = torch:main\n"
    files = {
        "torch/__init__.py": "",
        "torch/distributed/__init__.py": "",
        "torch/distributed/run.py": "",
    }
    make_wheel(index, "torch", files=files, entry_points=scripts)
    install("torch")
    with pytest.raises(BundleError, match=r"greet.py:1 imports 'yaml'"):
        user.write(TOOL).command_manifest(launcher)


def test_the_job_has_the_path_that_python_gives_the_script(user):
    user.write({"yaml.py": "raise SystemExit('this one is not on the path at home')"})
    user.write({"demo-1/go.py": "import yaml; print(yaml.safe_load('ok'))"})
    assert user.output_of("python", "demo-1/go.py") == "ok\n"


def test_two_scripts_each_get_their_own_module_of_one_name(user):
    for name in "ab":
        user.write(
            {f"{name}/go.py": "import util; print(util.N)", f"{name}/util.py": f"N = {name!r}"}
        )
    line = "python a/go.py && python b/go.py"
    assert user.output_of(line, flags=["--scope", "minimal"]) == "a\nb\n"


@pytest.mark.parametrize(
    "edit", ["import root", "import os, sys; sys.path.append(os.environ.get('X') or 'deep/er')"]
)
def test_a_folder_that_code_puts_on_the_path_in_its_own_way(user, edit):
    folder = "" if edit == "import root" else "deep/er/"
    user.write(
        {"app/root.py": "import sys; getattr(sys, 'path').insert(0, '.')", "pyproject.toml": ""}
    )
    user.write(
        {"app/go.py": f"{edit}\nimport lib; print(lib.WORD)", f"{folder}lib.py": "WORD = 'ok'"}
    )
    assert user.output_of("python", "app/go.py") == "ok\n"


HELLO = {
    "pyproject.toml": """
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
        [project]
        name = "hello"
        version = "1"
        scripts = {hello-tool = "hello.cli:main"}
    """,
    "src/hello/__init__.py": "",
    "src/hello/cli.py": "def main():\n    import yaml; print(yaml.safe_load('ok'))",
    "src/yaml.py": "raise SystemExit('site-packages comes before an editable install')",
    "run.sh": "PYTHONPATH=elsewhere uv run hello-tool",
}


@pytest.mark.parametrize("words", [["hello-tool"], ["uv", "run", "hello-tool"], ["bash", "run.sh"]])
def test_the_projects_own_console_script(user, install, words):
    install("pyyaml", "--editable", user.write(HELLO).folder)
    assert user.output_of(*words) == "ok\n"


def test_a_declared_console_script_with_nothing_installed(user, install):
    install()
    user.write({**HELLO, "requirements.txt": "pyyaml"})
    (user.folder / "src/yaml.py").unlink()
    assert user.output_of("hello-tool") == "ok\n"


@pytest.fixture
def tool(install, index):
    """A dependency with a program, in a venv that is on the PATH."""
    files = {"tool.py": "def main(): print('ok')\nif __name__ == '__main__': main()"}
    make_wheel(index, "tool", files=files, entry_points="[console_scripts]\nthe-tool = tool:main\n")
    return {"PATH": f"{install('tool')}/bin:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    "call",
    [
        "subprocess.check_output(['the-tool', name])",
        "subprocess.check_output([sys.executable, '-m', 'tool'] + [name])",
        "subprocess.check_output(f'the-tool {name} | cat', shell=True)",
        "subprocess.run(shlex.split('env A=1 the-tool'), capture_output=True).stdout",
        "os.popen(f'{sys.executable} -m tool').read().encode()",
    ],
)
def test_a_program_that_the_code_starts_is_pinned(user, tool, call):
    user.write(
        {"main.py": f"import os, shlex, subprocess, sys\ndef run(name='x'): return {call}.decode()"}
    )
    assert direct_pins(user.manifest()) == {"tool"}
    assert user.result("main:run") == "ok\n"


MAKEFILE = """
    .PHONY: all
    DIR ?= tools
    RUN := python -u
    RUN += $(DIR)/go.py
    all: first  # The default.
    first: words.txt
    \t@for n in 1; do \\
    \t  test $$n = 1 && ${RUN} $< $(shell echo x); \\
    \tdone
    tool: ; @the-tool
    both:
    \t@$(MAKE) -s tool
    clean:
    \tpython unused.py
"""


@pytest.mark.parametrize(
    "words",
    ["make -s", "make -j 2 -s -f Makefile first DIR=./tools", "cd tools && make -s -C .. all"],
)
def test_make_is_followed_to_its_goals_recipes(user, words):
    user.write(TOOL | {"Makefile": MAKEFILE, "words.txt": ""})
    manifest = user.command_manifest(words, scope="minimal")
    assert paths(manifest) == {"Makefile", "words.txt", "tools/go.py", "tools/greet.py"}
    assert (direct_pins(manifest), codes(manifest)) == ({"PyYAML"}, [])
    assert user.output_of(words, flags=["--scope", "minimal"]) == "ok\n"


@pytest.mark.parametrize("goal", ["run", "answer && ./answer"])
def test_what_make_has_made_at_home_is_made_again(user, goal):
    makefile = "run: answer\n\t./answer\nanswer: main.o\n\tcc -o $@ $^"
    source = '#include <stdio.h>\nint main() {{ puts("{}"); }}'.format
    user.write({"Makefile": makefile, "main.c": source("stale"), ".gitignore": "answer\n*.o"})
    user.commit().execute(["make"])
    user.write({"main.c": source("fresh")})
    assert paths(user.command_manifest(f"make -s {goal}")) == {".gitignore", "Makefile", "main.c"}
    assert user.output_of(f"make -s {goal}") == "fresh\n"


@pytest.mark.parametrize(
    ("makefile", "sent"),
    [
        (".PHONY: data\nall: data\ndata: Makefile\n\ttrue", True),
        ("all: data/e=3.csv\n%:\n\t@:", True),
        ("all: data/e=3.csv\n%.csv: %.xlsx\n\tconvert $<", True),
        ("all: data/e=3.csv\n%.csv: Makefile\n\ttouch $@", False),
        ("all: SEED = 1\nall: ; cat data/e=3.csv", True),
        ("all:\n\t$(RM) -r data", False),
    ],
)
def test_makes_inputs_travel_and_its_products_do_not(user, makefile, sent):
    user.write({"Makefile": makefile, "data/e=3.csv": "", ".gitignore": "data"}).commit()
    line = "make && ls data" if "PHONY" in makefile else "make"
    assert ("data/e=3.csv" in paths(user.command_manifest(line))) == sent


def test_a_program_in_a_recipe_is_pinned(user, tool):
    assert user.write({"Makefile": MAKEFILE}).output_of("make", "-s", "both", env=tool) == "ok\n"


def test_a_makefile_that_never_ends_is_read_quickly_and_refuses_nothing(user):
    makefile = (
        "A = $(A)$(A)$(A)$(A)$(A)$(A)$(A)$(A)\nall: all\n\t$(MAKE) all\n\tpython gone.py $(A)"
    )
    assert codes(user.write({"Makefile": makefile}).command_manifest("make")) == []


@pytest.mark.parametrize("line", ["our-tool", "name=our; $(echo $name)-tool"])
def test_a_program_of_the_project_that_is_on_the_path(user, tmp_path, line):
    program = "#!/usr/bin/env python\nimport pathlib, yaml\nprint((pathlib.Path(__file__).parent / '../word').read_text())"
    user.write({"my bin/our-tool": program, "word": "ok"})
    user.write({"my bin/python": "#!/bin/sh\nexit 1"})  # A wrapper, which is for home alone.
    for file in (user.folder / "my bin").iterdir():
        file.chmod(0o755)
    user.commit()
    on_path = {"PATH": f"{user.folder}/my bin:{os.environ['PATH']}"}
    user.bundle("build", "-o", tmp_path / "out", "--require", "pyyaml", "--", line, env=on_path)
    shutil.rmtree(user.folder / "my bin")
    assert user.bundle("run", tmp_path / "out").stdout == "ok\n"


def test_a_project_that_setup_py_has_installed_is_not_pinned(user, install):
    site = site_packages(install("pyyaml"))
    metadata = "Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n"
    egg = {"PKG-INFO": metadata, "top_level.txt": "lab\n", "requires.txt": "pyyaml\n"}
    for folder in ("src/lab.egg-info", site / "lab-1.0-py3.11.egg-info"):
        user.write({f"{folder}/{name}": text for name, text in egg.items()})
    package = "import pkgutil, yaml\nWORD = yaml.safe_load(pkgutil.get_data('lab', 'word'))"
    user.write({f"{site}/lab/__init__.py": package, f"{site}/lab/word": "ok"})
    user.write({"setup.py": "", "tools/go.py": "import lab; print(lab.WORD)"})
    assert direct_pins(user.command_manifest("tools/go.py")) == {"PyYAML"}
    assert user.output_of("tools/go.py") == "ok\n"


def test_run_does_not_find_the_laptops_programs(user, tool):
    user.write({"main.py": "import subprocess\ndef run(name): subprocess.run([name, 'x'])"})
    said = user.bundle("run", "main:run", "--arg", "name=the-tool", expect=1, env=tool).stderr
    assert "add --require tool" in said


REFUSED = {
    "python go.py": "go.py:1 imports 'nowhere'",
    "python og.py": "did you mean 'go.py'?",
    "python -m nowhere": "the command runs 'nowhere'",
    "python -c 'import nowhere'": "imports 'nowhere'",
    "python typo.py": "typo.py:1 has a syntax error",
    "python pkg/mod.py": "python -m pkg.mod",
    "./go": "chmod +x go",
    "bash crlf.sh": "Windows line ends",
    "bash steps.sh": "steps.sh:2 starts gone.py",
    "python fine.py --token hf_" + "a" * 34: "--secret NAME",
    "broken.ipynb": "is not valid JSON",
    "": "is empty",
}


@pytest.mark.parametrize("line", REFUSED)
def test_what_cannot_run_is_refused(user, line):
    user.write(
        {"go": "", "go.py": "import nowhere", "typo.py": "print(", "pkg/mod.py": "from . import x"}
    )
    user.write(
        {
            "crlf.sh": b"true\r\n",
            "steps.sh": "set -e\npython gone.py",
            "broken.ipynb": "{",
            "fine.py": "",
        }
    )
    with pytest.raises(BundleError) as caught:
        user.command_manifest(line)
    assert REFUSED[line] in str(caught.value)
    assert "hf_a" not in str(caught.value)


@pytest.mark.parametrize(
    "line",
    [
        "python go.py || true",
        'if [ -n "$FANCY" ]; then python go.py; fi',
        "pip install nowhere && python go.py",
        "module load nowhere; python go.py",
        "python untaken.py",
        "python early.py",
        '[ "$MODE" = b ] && python go.py',
        "python -c 'import nowhere' 2>/dev/null && echo have",
        "python go.py; [ $? = 0 ] || echo without",
        "PYTHONPATH=/on/the/host python go.py",
        "export PYTHONPATH=$(git rev-parse --show-toplevel)/lib; python go.py",
    ],
)
def test_what_may_never_run_is_only_a_note(user, line):
    user.write({"early.py": "import sys\nif not sys.argv[1:]:\n    sys.exit()\nimport nowhere"})
    untaken = (
        "import sys\ndef never():\n    import a; open('absent.csv')\nif sys.argv[1:]:\n    import b"
    )
    manifest = user.write({"go.py": "import nowhere", "untaken.py": untaken}).command_manifest(line)
    assert codes(manifest) == []
    assert "missing-import" in note_codes(manifest)


@pytest.mark.parametrize(
    "line",
    [
        "if [ -f absent ]; then cd bin; fi; python tools/go.py",
        "pushd bin >/dev/null; popd >/dev/null; python tools/go.py",
        "cd tools || exit 1; python go.py",
        "env -C tools python go.py",
        "uv run --directory tools go.py",
        "echo 'print(\"ok\")' >made.py; python made.py",
        "source bin/paths.sh; python $TOOLS/go.py",
        "python too*/go.py",
        "f() { local S=absent.py; }; S=tools/go.py; f; python $S",
        "set -e; set +e; no-such-tool 2>/dev/null; python tools/go.py",
        "for name in $(ls data); do cat data/$name; done",
        "python link.py",
        "python assigns.py",
    ],
)
def test_what_runs_at_home_is_not_refused(user, line):
    user.write(
        {
            **TOOL,
            "bin/paths.sh": 'TOOLS=$(dirname "${BASH_SOURCE[0]}")/../tools',
            "data/a": "ok\n",
            ".gitignore": "data",
        }
    )
    user.write(
        {
            "assigns.py": "import sys\nsys.path = ['tools'] + sys.path\nimport greet; print(greet.WORD)"
        }
    )
    (user.folder / "link.py").symlink_to("tools/go.py")
    assert user.output_of(line) == "ok\n"


def test_a_script_among_the_arguments_is_followed(user):
    user.write(
        {
            "judge.py": "",
            "solve.sh": "python solve.py",
            "solve.py": "open('build/a.dat')",
            "build/a.dat": "",
        }
    )
    manifest = user.write({".gitignore": "build"}).command_manifest(
        "python", "judge.py", "./solve.sh"
    )
    assert "build/a.dat" in paths(manifest)


def test_a_compiled_program_runs_only_on_its_own_platform(user):
    shutil.copy(shutil.which("echo"), user.folder / "echo")
    assert user.output_of("./echo", "ok") == "ok\n"
    with pytest.raises(BundleError, match="echo is compiled for"):
        user.command_manifest(
            "./echo", "ok", platform="linux-aarch64" if platform.machine() == "x86_64" else "linux"
        )


def test_the_jobs_variables_count_as_the_commands(user):
    user.write(
        {"go.py": "import glob, os, m; print(glob.glob(os.environ['D'] + '/*'))", "lib/m.py": ""}
    )
    user.write({"data/x/a": "", ".gitignore": "data"})
    flags = ["--setenv", "D=data/x", "--setenv", "PYTHONPATH=lib"]
    assert user.output_of("python", "go.py", flags=flags) == "['data/x/a']\n"


def notebook(*cells):
    listed = [
        {
            "cell_type": "code",
            "id": f"c{n}",
            "metadata": {},
            "outputs": [],
            "execution_count": None,
            "source": cell,
        }
        for n, cell in enumerate(cells)
    ]
    kernel = {"kernelspec": {"name": "only-at-home", "display_name": "x", "language": "python"}}
    return json.dumps({"cells": listed, "metadata": kernel, "nbformat": 4, "nbformat_minor": 5})


def test_a_notebook_comes_back_executed(user, install):
    install("pyyaml", "nbclient", "ipykernel")
    cells = ["%%time\nimport greet, sys", "!python go.py\ngreet.WORD, sys.argv[1:]"]
    user.write({**TOOL, "tools/my book.ipynb": "\ufeff" + notebook(*cells)})
    user.bundle("run", "tools/my book.ipynb", "--scope", "minimal", "--", "it's")
    executed = json.loads((user.folder / "tools/my book.executed.ipynb").read_text())
    *pieces, value = executed["cells"][1]["outputs"]  # A stream may be split, even in a line.
    printed = "".join(text for piece in pieces for text in piece["text"])
    assert (printed, value["data"]["text/plain"]) == ("ok\r\n", ["""('ok', ["it's"])"""])
    # Otherwise an earlier run's executed notebook would be taken for this one's.
    done = user.execute([sys.executable, "-c", CLI_WITH_HIDDEN_OUTPUT, "result"], expect=3)
    assert "cannot open" in done.stderr

    user.write({"tools/my book.ipynb": notebook("1 / 0")})
    assert "ZeroDivisionError" in user.bundle("run", "tools/my book.ipynb", expect=1).stderr
    assert "ZeroDivisionError" in (user.folder / "tools/my book.executed.ipynb").read_text()


def test_a_notebooks_odd_cells(user, install):
    install("attrs", "nbclient", "ipykernel")
    cells = [
        "import attrs\nx = (5\n  != 3)\n%time y = 2",
        "%%writefile made.py\npass",
        "import made",
    ]
    manifest = user.write({"a.ipynb": notebook(*cells)}).command_manifest("a.ipynb", scope="auto")
    assert ("attrs" in direct_pins(manifest), codes(manifest)) == (True, [])


@pytest.mark.parametrize("magic", ["%matplotlib inline", "%pylab"])
def test_a_magic_brings_the_library_that_it_loads(user, install, index, magic):
    make_wheel(index, "matplotlib")
    make_wheel(index, "numpy", "99")
    install("matplotlib", "numpy", "nbclient", "ipykernel")
    manifest = user.write({"a.ipynb": notebook(magic)}).command_manifest("a.ipynb")
    assert "matplotlib" in direct_pins(manifest)


def test_a_command_is_built_inspected_checked_compared_and_repeated(user, tmp_path):
    user.write({"train.py": "import sys, yaml; print('got', sys.argv[1:])"})
    file = user.bundle("build", "train.py", "--", "--lr", "a b").stdout.strip()
    assert file == "train.bundle.tar.gz"
    document = user.json("inspect", file)
    assert (document["format"], document["command"]) == (2, ["python", "train.py", "--lr", "a b"])
    assert "ok: " in user.bundle("check", file, "--strict", "--imports").stdout
    assert "got ['--lr', 'a b']" in user.bundle("run").stdout
    assert "got ['--lr', 'a b', '$HOME']" in user.bundle("run", file, "--", "$HOME").stdout

    before = (user.folder / file).read_bytes()
    user.bundle("build", "train.py", "--", "--lr", "a b")
    assert (user.folder / file).read_bytes() == before
    user.bundle("build", "-o", "other.bundle.tar.gz", "--", "python", "train.py")
    assert "~ entry" in user.bundle("diff", file, "other.bundle.tar.gz", expect=1).stdout

    (tmp_path / "by hand").mkdir()
    user.execute(["tar", "xf", file, "-C", tmp_path / "by hand"])
    done = user.execute([sys.executable, tmp_path / "by hand/runner.pyz"])
    assert ("got ['--lr', 'a b']" in done.stderr, done.stdout) == (True, "")


def test_exec_is_on_the_same_path(user):
    user.write({**TOOL, "main.py": "import attrs\ndef run(): pass"})
    assert "ok\n" in user.bundle("exec", "--", "python", "tools/go.py").stdout
    both = "python tools/go.py && python -c 'import attrs, main'"
    assert "ok\n" in user.bundle("exec", "--bundle", "main:run", "--scope", "minimal", both).stdout


def test_a_list_of_words_is_a_command_in_python(user):
    script = "import bundler\njob = bundler.ship(bundler.build(['python', 'tools/go.py']), 'local')\nprint(job.result(), job.logs())"
    assert user.write(TOOL).script(script).stdout.split() == ["0", "ok"]


def test_the_laptops_own_paths_stay_out_of_the_command(user, research_venv):
    words = (f"{research_venv}/bin/python", f"{user.folder}/tools/go.py")
    assert user.write(TOOL).command_manifest(*words).entry.command == ("python", "tools/go.py")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["run", "go.py", "--epochs", "3"], "go after --"),
        (["run", "og.py"], "did you mean 'go.py'?"),
        (["run", "go.py", "--arg", "x=1"], "takes no --arg"),
        (["run", "go:main", "--", "x"], "takes no words"),
        (["run", "--", "--lr", "1"], "is no command"),
        (["build"], "nothing is named"),
        (["exec", "--nodes", "0", "--", "tool", "--json"], "--nodes cannot be 0"),
    ],
)
def test_bad_usage_is_named(user, words, expected):
    assert expected in user.write({"go.py": ""}).refused(*words)


def test_several_nodes_start_no_ray_for_a_command(user):
    flags = ["--cluster", "curnagl", "--nodes", "2", "--dry-run"]
    user.write({"go.py": "", "main.py": "def run(): pass"})
    assert "srun" in user.bundle("ship", "main:run", *flags).stdout
    assert "srun" not in user.bundle("ship", "go.py", *flags).stdout
