"""A command is held against its parser before the queue, and is refused only if it would fail."""

import contextlib
import io
import json
import runpy
import shlex
import sys
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bundle_runner.errors import BundleError
from bundler.config.project import Project
from bundler.contents.building import build_bundle
from bundler.contents.code import Code

ARGPARSE = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--learning-rate", "-l", type=float, default=0.1)
    parser.add_argument("--optimizer", choices=["adam", "sgd"])
"""
PARSE = "parser.parse_args()"
CLICK = """
    import click
    @click.group()
    def cli(): pass
    @cli.command()
    @click.option("--epochs", default=1)
    @click.option("--size", type=click.Choice(["small", "large"]))
    def train_model(epochs, size): pass
    cli()
"""
TYPER = """
    from typing import Annotated, Optional
    import typer
    app = typer.Typer()
    @app.command()
    def train(name: str, batch_size: Annotated[int, typer.Option("--batch", "-b")] = 1,
              resume: bool = False, tags: Optional[list[str]] = typer.Option(None)): pass
    app()
"""
HYDRA = {
    "main.py": """
        import hydra
        @hydra.main(config_path="conf", config_name="config", version_base="1.3")
        def main(config):
            hydra.utils.instantiate(config.model)
        main()
    """,
    "nets.py": "class Small:\n    def __init__(self, width): pass",
    "conf/config.yaml": "defaults: [model: small, _self_]\nseed: 0\nunused: {_target_: nets.Gone}",
    "conf/model/small.yaml": "_target_: nets.Small\nwidth: 8",
    "conf/model/broken.yaml": "_target_: nets.Smal\nwidth: 8",
}


def program(*parts):
    return "\n".join(map(textwrap.dedent, parts))


def refusal(user, line):
    try:
        user.command_manifest("python", "main.py", *shlex.split(line), exclude=("click", "typer"))
    except BundleError as error:
        return str(error)
    return None


def runs_at_home(user, line):
    done = user.execute([sys.executable, "main.py", *shlex.split(line)], expect=None)
    return done.returncode == 0


MISTAKES = [
    (program(ARGPARSE, PARSE), "--learning_rate 1", "no option --learning_rate", "'--learning-rate'?"),
    (program(ARGPARSE, PARSE), "--optimizer adma", "invalid choice: 'adma'", "'adam'?"),
    (program(ARGPARSE, PARSE), "-l fast", "invalid float value: 'fast'", "correct"),
    (program(ARGPARSE, PARSE), "optimizer=sgd", "takes no argument", "'--optimizer'?"),
    (program(ARGPARSE, "parser.add_argument('data')", PARSE), "", "required: data", "add it"),
    (program(ARGPARSE, "parser.add_argument('-out', required=True)", PARSE), "-otu x", "no option -otu", "'-out'?"),
    (program(ARGPARSE, "parser.add_subparsers().add_parser('train')", PARSE), "trian", "'trian'", "'train'?"),
    (program(ARGPARSE, "for n in ('a', 'b'): parser.add_argument(f'--no-{n}x')", PARSE), "--no-cx 1", "no option --no-cx", "did you mean"),
    (program(ARGPARSE, "import os\nif os.cpu_count(): parser.add_argument('--cpus')", PARSE), "--cups 1", "no option --cups", "'--cpus'?"),
    (program(ARGPARSE, "try:\n    parser.parse_args()\nexcept Exception:\n    pass"), "--x", "no option --x", "the options are"),
    (program(ARGPARSE, """
        class Base:
            def add(self, parser): parser.add_argument("--base")
        class Train(Base):
            def add(self, parser):
                super().add(parser)
                parser.add_argument_group("more").add_argument("--steps")
        Train().add(parser)
     """, PARSE), "--base 1 --stesp 2", "no option --stesp", "'--steps'?"),
    (program(ARGPARSE, "import logging, sys\nlogging.info(sys.argv)\ndef main(argv=None): parser.parse_args(argv)\nmain(sys.argv[1:])"), "--x", "no option --x", "the options are"),
    (program(ARGPARSE, "parser.add_argument('--amp', action='store_true')", PARSE), "--amp true", "no argument 'true'", "--amp takes no value"),
    (program(ARGPARSE, "parser.add_argument('--n', type=str.lower, choices=list({'a': 1}))", PARSE), "--n Zz", "invalid choice", "are: a"),
    (program(ARGPARSE, "parser.add_argument('--f', type=argparse.FileType())", PARSE), "--f a.txt", "reads a.txt", "--exclude"),
    (program(ARGPARSE, "import os\nos.makedirs('out')\nopen('out/a.txt')"), "", "reads out/a.txt", "--exclude"),
    (CLICK.replace("default=1", "type=click.Path(exists=True)"), "train-model --epochs a.txt", "reads a.txt", "--exclude"),
    ("import enum, typer\nclass O(enum.Enum): a = 'adam'\ndef main(o: O): pass\ntyper.run(main)", "adma", "cannot be 'adma'", "'adam'?"),
    (CLICK, "train-model --epoch 2", "no option --epoch", "'--epochs'?"),
    (CLICK, "train-model --epochs many", "--epochs cannot be 'many'", "as int"),
    (CLICK, "train-model --size smal", "--size cannot be 'smal'", "'small'?"),
    (CLICK, "trian-model", "no command 'trian-model'", "'train-model'?"),
    (TYPER, "a --batch-size 2", "no option --batch-size", "'--batch'?"),
    (TYPER, "--resume", "Missing argument", "add it"),
    ("import typer\ndef main(lr: float = 1): pass\ntyper.run(main)", "--rl 1", "no option --rl", "--lr"),
]  # fmt: skip


@pytest.mark.parametrize(("source", "line", "message", "hint"), MISTAKES)
def test_a_mistake_is_refused_with_what_was_meant(user, source, line, message, hint):
    said = refusal(user.write({"main.py": source}), line)
    assert message in said
    assert hint in said.partition("hint:")[2]
    assert said.startswith("main.py:")
    assert not runs_at_home(user, line)


WORKING = [
    (program(ARGPARSE, PARSE), "--learn 1e-3 --opt=sgd"),
    (program(ARGPARSE, PARSE), "--help --other"),
    (program(ARGPARSE, "parser.parse_known_args()"), "--other 1"),
    (program(ARGPARSE, "parser.parse_args([])"), "--other 1"),
    (program(ARGPARSE, "import sys\nsys.argv.remove('--other')", PARSE), "--other"),
    (program(ARGPARSE, "import sys\nif '--list' in sys.argv: sys.exit(0)", PARSE), "--list"),
    (program(ARGPARSE, "import os\nif os.cpu_count(): raise SystemExit", PARSE), "--other"),
    (program(ARGPARSE, "import os\nif not os.cpu_count(): parser.parse_args()"), "--other"),
    (program(ARGPARSE, "try:\n    parser.parse_args()\nexcept SystemExit:\n    pass"), "--other"),
    (program(ARGPARSE, "import operator\noperator.methodcaller('add_argument', '--other')(parser)", PARSE), "--other 1"),
    (program(ARGPARSE, "import string\nfor c in string.digits: parser.add_argument('--n' + c)", PARSE), "--n3 1"),
    (program(ARGPARSE, "exec('parser.add_' + 'argument(\"--\" + \"other\")')", PARSE), "--other 1"),
    (program(ARGPARSE, "getattr(parser, 'add_argument'.casefold())('--o' + 'ther')", PARSE), "--other 1"),
    (program(ARGPARSE, "import options", PARSE), "--other 1"),
    (program(ARGPARSE, "parser.add_argument('--a', required=True).required = False", PARSE), ""),
    (program(ARGPARSE, "parser.add_argument('--a', required=bool(id(1)) is False)", PARSE), ""),
    (program(ARGPARSE, "parser.add_argument('rest', nargs=argparse.REMAINDER)", PARSE), "x --other"),
    (program(ARGPARSE, "parser.add_argument('--amp', action=argparse.BooleanOptionalAction)", PARSE), "--no-amp"),
    (program(ARGPARSE, "parser.add_argument('--n', type=lambda t: t.upper(), choices=['A'])", PARSE), "--n a"),
    (program(ARGPARSE, "parser.error = print", PARSE), "--other"),
    (program(ARGPARSE, "import atexit\natexit.register(parser.parse_args)"), "--learning-rate 1"),
    (program(ARGPARSE, "def later():\n    yield parser.parse_args()\nlater()"), "--other"),
    (program(ARGPARSE, "def add(): parser.add_argument('--ot' + 'her')\nlist(map(lambda f: f(), {1: add}.values()))", PARSE), "--other 1"),
    (program(ARGPARSE, "import heapq\ndef add(): parser.add_argument('--ot' + 'her')\nheapq.nsmallest(1, [add])[0]()", PARSE), "--other 1"),
    (program(ARGPARSE, "class A:\n    def __init_subclass__(c): parser.add_argument('--' + c.__name__)\nclass other(A): pass", PARSE), "--other 1"),
    (program(ARGPARSE, "class A:\n    def __enter__(s): parser.add_argument('--other')\n    def __exit__(*a): pass\nwith A(): pass", PARSE), "--other 1"),
    ("import argparse\nclass P(argparse.ArgumentParser):\n    def error(self, m): pass\nP().parse_args()", "--other"),
    (program(ARGPARSE, "on = False\nfor n in range(20):\n    if on: parser.add_argument(f'--k{n}')\n    on = True", PARSE), "--k19 1"),
    (program(ARGPARSE, "import sys\nwords = sys.argv\nwords.pop(1)", PARSE), "train"),
    (program(ARGPARSE, "list(map(parser.add_argument, ['--other']))", PARSE), "--other 1"),
    (program(ARGPARSE, "KNOWN = ['a']\nclass Meta(type):\n    def __init__(c, n, *_): KNOWN.append(n.lower())\nclass BigNet(metaclass=Meta): pass\nparser.add_argument('--net', choices=KNOWN)", PARSE), "--net bignet"),
    (CLICK, "train-model --epochs 2 --size large"),
    (CLICK.replace("default=1", "default=1, required=True"), "train-model"),
    (CLICK.replace("default=1", "type=click.Tuple([int, int])"), "train-model --epochs 1 2"),
    (CLICK.replace("default=1", "required=True").replace("cli(): pass", "cli(): click.get_current_context().default_map = {'train-model': {'epochs': 1}}"), "train-model"),
    (CLICK.replace("cli(): pass", "cli(): raise SystemExit"), "train-model --other"),
    (CLICK.replace("group()", "group(context_settings={'help_option_names': ['-?']})"), "train-model -?"),
    ("import typer\ndef main(T: float = 1, fast: bool = typer.Option(default_factory=bool)): pass\ntyper.run(main)", "--T 2 --fast"),
    (CLICK.replace("command()", "command(context_settings={'ignore_unknown_options': True, 'allow_extra_args': True})"), "train-model --other"),
    (CLICK.replace("default=1", "required=True, envvar='HOME', type=str"), "train-model"),
    (CLICK.replace("@cli.command()", "@cli.command()\n    @click.version_option('1')"), "train-model --version"),
    (CLICK.replace("@cli.command()", "@cli.command()\n    @click.confirmation_option()"), "train-model --yes"),
    (TYPER, "a -b 2 --no-resume --tags x --tags y"),
]  # fmt: skip


@pytest.mark.parametrize(("source", "line"), WORKING)
def test_a_command_that_runs_at_home_is_not_refused(user, source, line):
    options = "import __main__\n__main__.parser.add_argument('--oth' + 'er')"
    user.write({"main.py": source, "options.py": options})
    assert runs_at_home(user, line)
    assert refusal(user, line) is None


_NAMES = st.sampled_from(["--lr", "--layers", "--out", "-o", "-v"])
_WORDS = st.lists(
    _NAMES | st.sampled_from(["1", "0.5", "a", "-1", "--l", "--lr=2", "-vo", "--x"]), max_size=4
)
_ARGPARSE_KINDS = ["", "type=int", "action='store_true'", "action='count'", "nargs='+'", "nargs='?'", "required=True", "choices=['a']", "action='append'", "nargs=2"]  # fmt: skip
_CLICK_KINDS = ["", "type=int", "is_flag=True", "count=True", "default=0.5", "required=True", "type=click.Choice(['a'])", "multiple=True", "nargs=2"]  # fmt: skip


def _argparse_program(options, positional):
    lines = [f"parser.add_argument({name!r}, {kind})" for name, kind in options.items()]
    lines += ["parser.add_argument('data')"] * positional
    return "\n".join(["import argparse", "parser = argparse.ArgumentParser()", *lines, PARSE])


def _click_program(options, positional):
    lines = [f"@click.option({name!r}, {kind})" for name, kind in options.items()]
    lines += ["@click.argument('data')"] * positional
    return "\n".join(["import click", "@click.command()", *lines, "def main(**_): pass", "main()"])


@pytest.mark.parametrize(
    ("write", "kinds"), [(_argparse_program, _ARGPARSE_KINDS), (_click_program, _CLICK_KINDS)]
)
@settings(max_examples=60)
@given(data=st.data(), positional=st.booleans(), words=_WORDS)
def test_a_plain_parser_refuses_what_it_would_refuse_at_home(
    user, monkeypatch, write, kinds, data, positional, words
):
    options = data.draw(st.dictionaries(_NAMES, st.sampled_from(kinds), max_size=4))
    user.write({"main.py": write(options, positional)})
    monkeypatch.setattr(sys, "argv", ["main.py", *words])
    status = 0
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            runpy.run_path(str(user.folder / "main.py"), run_name="__main__")
    except SystemExit as ending:
        status = ending.code
    assert bool(refusal(user, shlex.join(words))) == bool(status)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed=1 +more=2 model.width=4", None),
        ("-m seed=1,2 model=small", None),
        ("sede=1", "did you mean 'seed'?"),
        ("model.widht=1", "did you mean 'model.width'?"),
        ("model=smal", "no 'smal' in its config group model"),
        ("-m model=small,smal", "did you mean 'small'?"),
        ("-m seed=range(3) sede=1", "did you mean 'seed'?"),
        ("--config-name=confg", "did you mean 'config'?"),
        ("+seed=1", "already has seed"),
        ("--seed=1", "Hydra takes overrides, as seed=1"),
        ("model=broken", "nets has no Smal"),
        ("model._target_=collections.Counter", None),
    ],
)
def test_overrides_and_targets_are_held_against_the_configs(user, install, line, message):
    install("hydra-core")
    said = refusal(user.write(HYDRA), line)
    assert message in said if message else said is None
    assert runs_at_home(user, line) is (message is None)


def test_an_edited_config_is_composed_again_and_python_s_own_configs_refuse_nothing(user, install):
    install("hydra-core")
    assert refusal(user.write(HYDRA), "seed=1") is None
    user.write({"conf/config.yaml": "defaults: [model: small]"})
    assert "has no seed" in refusal(user, "seed=1")
    user.write({"nets.py": f"from hydra.core.config_store import ConfigStore\n{HYDRA['nets.py']}"})
    user.write({"main.py": f"import nets\n{program(HYDRA['main.py'])}"})
    assert refusal(user, "seed=1") is None


TABLE = """
    def table(folder="inputs/", name="ants"):
        return open("{}{}.tsv".format(folder, name)).read()
"""


def test_a_file_that_is_sure_to_be_read_must_exist(user):
    user.write({"main.py": program(TABLE, "print(table())"), "inputs/ant.tsv": ""})
    said = refusal(user, "")
    assert "main.py:2 reads inputs/ants.tsv, which does not exist here" in said
    assert "did you mean 'inputs/ant.tsv'?" in said
    assert user.command_manifest("main.py", exclude=("inputs/ants.tsv",))
    user.write({"inputs/ants.tsv": ""})
    assert refusal(user, "") is None
    user.write({"main.py": TABLE})
    assert "inputs/bees.tsv" in user.refused("run", "main:table", "--arg", "name=bees")


@pytest.mark.parametrize(
    "before",
    [
        "open('inputs/ants.tsv', 'w').close()",
        "import os\nos.system('touch inputs/ants.tsv')",
        "import pathlib\npathlib.Path('inputs', 'ants.tsv').touch()",
        "import numpy\nnumpy.savetxt('inputs/ants.tsv', [1])",
        "import prepare",
        "import os, sys\nif not os.path.exists('inputs/ants.tsv'): sys.exit()",
        "import contextlib\ntable = contextlib.contextmanager(table).__repr__",
        "step = 0\nwhile step < 30:\n    step += 1\n    if step % 10 == 0: open('inputs/ants.tsv', 'w')",
        "import os\nassert os.system('touch inputs/ants.tsv') == 0",
        "class Made:\n    def __enter__(s): open('inputs/ants.tsv', 'w')\n    def __exit__(*a): pass\nwith Made(): pass",
        "import pathlib\npathlib.Path('inputs/other').replace('inputs/ants.tsv')",
    ],
)
def test_a_file_that_the_job_may_make_is_not_missed(user, before):
    files = {"inputs/other": "", "prepare.py": "open('inputs/ants.tsv', 'w').close()"}
    user.write({"main.py": program(TABLE, before, "table()"), **files})
    assert refusal(user, "") is None
    assert runs_at_home(user, "")


@pytest.mark.parametrize(
    "source",
    [
        "for name in ('absent', 'here'):\n    try: open(name)\n    except OSError:\n        if name != 'here': continue\n        raise",
        "import contextlib\n@contextlib.contextmanager\ndef quiet():\n    try: yield\n    except OSError: pass\nwith quiet(): open('absent')",
        "import sys\ntry: open('absent')\nfinally: sys.exit(0)",
        "any(open(name) for name in ['here', 'absent'])",
        "name = 'absent'\nglobals()['na' + 'me'] = 'here'\nopen(name)",
        "import argparse\na = argparse.Namespace(name='absent')\na.__dict__['name'] = 'here'\nopen(a.name)",
        "a = b = {'name': 'absent'}\nb |= {'name': 'here'}\nopen(a['name'])",
        "import json, random\nrows = json.load(open('here'))\nfor row in rows: open(random.choice(rows)[0])",
    ],
)
def test_a_read_that_need_not_fail_is_not_refused(user, source):
    user.write({"main.py": source, "here": json.dumps([["here"]] * 20_000)})
    assert runs_at_home(user, "")
    assert refusal(user, "") is None


def test_a_method_is_not_taken_for_one_of_a_new_object(user):
    script = """
        import bundler, dataclasses, functools
        def read(name="placeholder.txt"): return open(name).read()
        @dataclasses.dataclass
        class Reader:
            name: str = "placeholder.txt"
            def read(self): return open(self.name).read()
        print(bundler.remote(Reader("real.txt").read)())
        print(bundler.remote(functools.partial(read, name="real.txt"))())
    """
    assert user.write({"real.txt": "real"}).script(script).stdout == "real\nreal\n"


def test_an_earlier_step_may_make_a_file_or_a_config(user, install):
    install("hydra-core")
    steps = "set -e\necho '_target_: dict' > conf/model/new.yaml\npython {}"
    user.write({**HYDRA, "read.py": "open('conf/model/new.yaml')"})
    for command in ("main.py model=new", "read.py"):
        assert user.write({"job.sh": steps.format(command)}).command_manifest("bash", "job.sh")
    user.write({"job.sh": "set -e\nmkdir -p out/a\npython read.py"})
    assert user.write({"read.py": "import os\nos.listdir('out/a')"}).bundle("run", "job.sh")
    assert "out/b" in user.write({"read.py": "open('out/b')"}).refused("run", "job.sh")


def test_shell_scripts_launchers_and_sweeps_are_checked(user):
    user.write(
        {
            "main.py": program(ARGPARSE, PARSE),
            "job.sh": "#!/bin/bash\nRATE=$(date +%N)\npython main.py -l $RATE --optimiser sgd\n",
            "either.sh": "#!/bin/bash\npython main.py --new || python main.py\n",
            "sweep.yaml": "command: python main.py --optimizer {o}\nsweep: {o: [adam, sdg]}",
        }
    )
    assert "no option --optimiser" in user.refused("run", "job.sh")
    assert "no option --x" in user.refused(
        "build", "--", "torchrun", "--standalone", "main.py", "--x"
    )
    assert "invalid choice: 'sdg'" in user.refused("sweep", "sweep.yaml", "--cluster", "local")
    user.bundle("build", "either.sh")


def test_a_built_bundle_is_checked_when_its_command_is_whole(user):
    user.write({"main.py": program(ARGPARSE, "parser.add_argument('data')", PARSE)})
    file = user.bundle("build", "main.py").stdout.strip()
    user.write({"main.py": ""})
    user.bundle("check", file, "--strict")
    assert "required: data" in user.refused("run", file)
    assert "main.py:7 has no option --x" in user.refused("run", file, "--", "a", "--x")
    user.bundle("run", file, "--", "a")


def test_check_finds_a_mistake_in_a_bundle_that_was_built_unchecked(user, monkeypatch):
    user.write({"main.py": program(ARGPARSE, PARSE)})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("bundler.scan.scanner._evaluate", lambda *arguments: [])
        code = Code(Project.around(user.folder), commands=(("main.py", "--optimiser", "sgd"),))
        build_bundle(code, user.folder / "old.bundle.tar.gz")
    assert "no option --optimiser" in user.bundle("check", "old.bundle.tar.gz", expect=1).stdout
