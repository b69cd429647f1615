"""Writes projects that look at files and variables in many ways. A seed decides all of one."""

import json
import random
from dataclasses import dataclass, field

LIMIT = 20_000  # Stands for the 100 MB that travel unasked.
ROOT = "@ROOT@"  # Replaced by the project's absolute path.
PRIVATE = ("passwords.txt", "salaries.csv", "private/notes.txt", ".s3cfg")

FOLDERS = ("data", "results", "out", "logs", "checkpoints", "runs/a", "stuff", "my files", "x/y/z")
NAMES = ("a.txt", "b.txt", "last.json", "answers.key", "sim.env", "seq.fasta", "run.log", "noext")

# Each prints what it sees of the path `{p}`.
ON_FILES = (
    "print(open({p}).read())",
    "print(Path({p}).read_text())",
    "print(os.path.exists({p}))",
    "print(Path({p}).is_file())",
    "print(os.path.getsize({p}) if os.path.isfile({p}) else 0)",
    "print(os.access({p}, os.R_OK))",
    "try:\n    print(open({p}, 'rb').read(9))\nexcept BaseException:\n    print('default')",
    "with open({p}, 'a') as f:\n    f.write('more')",
    "old = open({p}).read() if os.path.exists({p}) else ''\nopen({p}, 'w').write(old + '+')",
    "open({p}, 'w').write('anew')",
    "shutil.copy({p}, 'copy{n}.out')",
    "print(subprocess.run(['cat', {p}], capture_output=True).stdout)",
    "print(helper.load({p}))",
    "print(linecache.getline(str({p}), 1))",
)
ON_FOLDERS = (
    "print(sorted(os.listdir({p})))",
    "print(sorted(e.name for e in os.scandir({p})))",
    "print(sorted(f.name for f in Path({p}).iterdir()))",
    "print(len(glob.glob(os.path.join({p}, '*.txt'))))",
    "print(len(glob.glob(str({p}) + '/**', recursive=True)))",
    "print(sorted(f.name for f in Path({p}).rglob('*.*')))",
    "print(sorted(f.name for f in Path({p}).glob('*/*')))",
    "print(sorted((len(d), len(f)) for _, d, f in os.walk({p})))",
    "print(os.path.isdir({p}), os.path.exists({p}))",
    "print(os.path.exists(os.path.join({p}, 'a.txt')))",
    "print(max(filter(Path.is_file, Path({p}).rglob('*')), key=os.path.getmtime).name)",
    "os.makedirs({p}, exist_ok=True)\nopen(os.path.join({p}, 'score{n}'), 'w').write('1')",
    "if not os.path.exists({p}):\n    os.makedirs({p})\n(Path({p}) / 'log{n}').write_text('x')",
    "shutil.rmtree({p}, ignore_errors=True)\nos.makedirs({p})\nprint(os.listdir({p}))",
    "n = len(os.listdir({p}))\nos.mkdir(os.path.join({p}, f'version_{{n}}'))\nprint(n)",
    "with open(os.path.join({p}, 'all.csv'), 'a') as f:\n    f.write('row')",
    "print(helper.count({p}))",
    "print(helper.Store({p}).names())",
)
ON_VARIABLES = (
    "print(os.environ.get({v!r}, 'default'))",
    "print(os.getenv({v!r}))",
    "print({v!r} in os.environ)",
    "try:\n    print(os.environ[{v!r}])\nexcept KeyError:\n    print('unset')",
    "print(helper.setting({v!r}))",
    "print(dict(os.environ).get({v!r}))",
    "print(os.path.expandvars('${v}'))",
    "print(subprocess.check_output('echo ${{{v}:-none}}', shell=True))",
)
HELPER = """import os
def load(where):
    with open(where) as stream:
        return stream.read()
def count(top):
    return sum(len(files) for _, _, files in os.walk(top))
def setting(name):
    return os.environ.get(name, "default")
class Store:
    def __init__(self, place):
        self.place = place
    def names(self):
        return sorted(os.listdir(self.place))
"""
IMPORTS = "import argparse, glob, json, linecache, os, shutil, subprocess, sys\n"
IMPORTS += "from pathlib import Path\nimport helper, settings\n"


@dataclass
class Project:
    is_function: bool
    has_git: bool
    earlier_runs: int
    files: dict = field(default_factory=dict)  # From the oldest to the newest. None is a folder.
    untracked: set = field(default_factory=set)
    ignored: list = field(default_factory=list)
    words: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    constants: list = field(default_factory=list)
    options: list = field(default_factory=list)
    config: dict = field(default_factory=dict)


def project(seed):
    dice = random.Random(seed)
    made = Project(dice.random() < 0.3, dice.random() < 0.75, dice.choice([0, 0, 1, 2]))
    made.files |= dict.fromkeys(PRIVATE, "not for the cluster")
    made.untracked |= set(PRIVATE)
    folders = dice.sample(FOLDERS, 3)
    steps = [step(dice, made, folders.pop(), n) for n in range(dice.randint(1, 3))]
    body = ["parser = argparse.ArgumentParser()", *made.options, "args = parser.parse_args()"]
    body += ["config = json.load(open('config.json'))"] * bool(made.config)
    lines = "\n".join([*body, *steps]).replace("\n", "\n    ")
    constants = "".join(f"{line}\n" for line in made.constants)
    ending = "if __name__ == '__main__':\n    run()\n"
    made.files |= {
        "main.py": f"{IMPORTS}{constants}def run():\n    {lines}\n{ending}",
        "settings.py": constants,
        "helper.py": HELPER,
        "config.json": json.dumps(made.config),
        ".gitignore": "".join(f"{line}\n" for line in made.ignored),
    }
    return made


def step(dice, made, folder, number):
    if dice.random() < 0.2:
        return variable_step(dice, made, number)
    names = dice.sample(NAMES, dice.randint(1, 4))
    names += ["sub/c.txt", "sub/deep/d.bin"][: dice.choice([0, 0, 1, 2])]
    files = [f"{folder}/{name}" for name in names]
    for name in dice.sample(files, len(files)):
        made.files[name] = name * (LIMIT if dice.random() < 0.008 else dice.randint(1, 5))
    if dice.random() < 0.25:
        made.files[f"{folder}/empty"] = None
    match dice.choice(["tracked", "untracked", "ignored", "ignored", "partly"]):
        case "untracked":
            made.untracked.update(files)
        case "ignored":
            made.ignored.append(f"/{folder}/")
        case "partly":
            made.ignored += ["*.txt", "*.log"]
    is_file = dice.random() < 0.45
    path = files[0] if is_file else folder
    if is_file and dice.random() < 0.2:
        made.files[path := f"top{number}_{names[0]}"] = "top"
        made.untracked.add(path)
    expression = naming(dice, made, path, number)
    use = dice.choice(ON_FILES if is_file else ON_FOLDERS)
    if dice.random() < 0.5:
        return f"p{number} = {expression}\n" + use.format(p=f"p{number}", n=number)
    return use.format(p=expression, n=number)


def variable_step(dice, made, number):
    name = "API_TOKEN" if dice.random() < 0.04 else dice.choice(["SEED", "MODE", f"LR_{number}"])
    if dice.random() < 0.8:
        made.variables[name] = f"value{number}x9Kq"
    if dice.random() < 0.04:
        return f"print(os.environ.get({name[::-1]!r}[::-1]))"
    return dice.choice(ON_VARIABLES).format(v=name)


def naming(dice, made, path, number):
    """An expression for the path, with whatever it needs added to the project."""
    parts, key = path.split("/"), dice.choice(["output_dir", "data", "save", "src", "thing"])
    key += str(number)
    if dice.random() < 0.04:  # No scan can work these out.
        return dice.choice([f"{path[::-1]!r}[::-1]", f"bytes({list(path.encode())}).decode()"])
    ways = ["literal", "join", "path", "format", "file", "absolute", "constant", "imported"]
    ways += ["default", "variable", "fallback", "config", "table"]
    match dice.choice(ways + ([] if made.is_function else ["option", "option", "given absolute"])):
        case "literal":
            return repr(path)
        case "join":
            return f"os.path.join(*{parts!r})" if dice.random() < 0.1 else joined(parts)
        case "path":
            return "(" + " / ".join([f"Path({parts[0]!r})", *map(repr, parts[1:])]) + ")"
        case "format":
            made.constants.append(f"{key.upper()} = {parts[-1]!r}")
            return "f'" + "/".join([*parts[:-1], "{" + key.upper() + "}"]) + "'"
        case "file":
            return f"(Path(__file__).parent / {path!r})"
        case "absolute":
            return repr(f"{ROOT}/{path}")
        case "constant" | "imported" as way:
            made.constants.append(f"{key.upper()} = {path!r}")
            return key.upper() if way == "constant" else f"settings.{key.upper()}"
        case "default":
            made.options.append(f"parser.add_argument('--{key}', default={path!r})")
            return f"args.{key}"
        case "option" | "given absolute" as way:
            made.options.append(f"parser.add_argument('--{key}')")
            made.words += [f"--{key}", path if way == "option" else f"{ROOT}/{path}"]
            return f"args.{key}"
        case "variable":
            made.variables[key.upper()] = dice.choice([path, f"{ROOT}/{path}"])
            return f"os.environ[{key.upper()!r}]"
        case "fallback":
            return f"os.environ.get('UNSET', {path!r})"
        case "config":
            made.config[key] = path
            return f"config[{key!r}]"
    made.constants.append(f"TABLE{number} = {{{key!r}: {path!r}}}")
    return f"TABLE{number}[{key!r}]"


def joined(parts):
    return f"os.path.join({', '.join(map(repr, parts))})"
