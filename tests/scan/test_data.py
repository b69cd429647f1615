import glob

import pytest

from bundler import BundleError
from tests.support.user import paths


def test_much_inferred_data_is_an_error_that_names_the_options(user):
    user.write(
        {
            "main.py": "def run(): return open('data/big.bin', 'rb').read(2).decode()",
            "data/big.bin": b"",
        }
    )
    with open(user.folder / "data/big.bin", "wb") as file:
        file.truncate(101_000_000)
    with pytest.raises(BundleError, match=r"(?s)main.py:1 .*100 MB.*--include.*--exclude.*--mount"):
        user.build()
    assert paths(user.manifest(exclude=("data/",))) == {"main.py"}
    user.write({"../host/big.bin": "ok"})
    assert user.result("main:run", "--mount", f"data={user.folder.parent / 'host'}") == "ok"


def test_an_absolute_path_is_noted_as_expected_on_the_host(user):
    manifest = user.write({"main.py": "def run(): return open('/scratch/me/x.csv')"}).manifest()
    [note] = manifest.notes
    assert (note.code, note.line) == ("host-path", 1)
    assert "/scratch/me/x.csv" in note.message


@pytest.mark.parametrize(
    "expression",
    [
        "os.path.join(os.path.dirname(__file__), 'files', 'a.txt')",
        "Path(__file__).with_name('files') / 'a.txt'",
        "Path(__file__).parent.joinpath('files', 'a.txt')",
        "os.path.dirname(__file__) + '/files/a.txt'",
        "f'{Path(__file__).parent}/files/a.txt'",
        "Path('pkg') / 'files' / 'a.txt'",
        "Path.cwd() / 'pkg/files/a.txt'",
        "'pkg/files/%s.txt' % name",
        "'pkg/files/{}.txt'.format(name)",
        "next(Path('pkg').rglob('*.txt'))",
        "resources.files(__package__) / 'files' / 'a.txt'",
        "resources.files('pkg.files') / 'a.txt'",
        "pkgutil.get_data(__name__, 'files/a.txt')",
    ],
)
def test_ways_of_naming_a_file(user, expression):
    header = "import os, pkgutil\nfrom importlib import resources\nfrom pathlib import Path\n"
    user.write({"pkg/__init__.py": "", "pkg/files/a.txt": "", "pkg/files/unused.csv": ""})
    user.write({"pkg/mod.py": f"{header}def run(name='a'):\n    return open({expression})"})
    assert paths(user.manifest("pkg.mod:run")) == {
        "pkg/__init__.py",
        "pkg/mod.py",
        "pkg/files/a.txt",
    }


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_saved_model_brings_the_modules_that_it_names(user, research_venv, protocol):
    main = (
        "import pickle\ndef run(): return int(pickle.load(open('model.bin', 'rb')).weights.sum())"
    )
    user.write({"main.py": main, "nets.py": "class Net: pass"})
    save = f"import nets, numpy, pickle; n = nets.Net(); n.weights = numpy.ones(3); pickle.dump(n, open('model.bin', 'wb'), {protocol})"
    user.execute([research_venv / "bin/python", "-c", save])
    assert user.result("main:run") == 3


NAMINGS = {
    "a default": "def run(d='data'): return os.listdir(d)",
    "an argument": "def load(d): return glob.glob(d + '/*')\ndef run(): return load('data')",
    "a setting": "C = {'root': 'data'}\ndef run(): return os.listdir(C['root'])",
    "a fallback": "def run(): return os.listdir(os.environ.get('UNSET', 'data'))",
    "a fallback that is made longer": "def run(): return glob.glob(os.getenv('UNSET', 'data') + '/*')",
    "also made": "D = 'data'\nos.makedirs(D, exist_ok=True)\ndef ls(d): return os.listdir(d)\ndef run(): return ls(D)",
    "also written": "P = 'data/a.txt'\ndef prep(): open(P, 'w')\ndef read(p): return open(p).read()\ndef run(): return read(P)",
    "resumed": "def run():\n    old = open('data/a.txt').read() if os.path.exists('data/a.txt') else ''\n    open('data/a.txt', 'w').write(old)\n    return old",
    "by a function": "def root(): return Path(__file__).parent\ndef run(): return (root() / 'data' / 'a.txt').read_text()",
    "in a URL": "def run(): return open('sqlite:///data/a.txt'[10:]).read()",
}


@pytest.mark.parametrize("way", NAMINGS)
def test_a_file_that_is_reached_indirectly_travels(user, way):
    user.write(
        {"data/a.txt": "a", "main.py": f"import glob, os\nfrom pathlib import Path\n{NAMINGS[way]}"}
    )
    assert paths(user.manifest()) == {"main.py", "data/a.txt"}


@pytest.mark.parametrize("pattern", ["**/*.txt", "a/**/*.txt", "[ab]/**/*.t?t", "*/**/*.*", "a/**"])
def test_include_matches_what_glob_does(user, pattern):
    names = ["top.txt", "a/.x.txt", "a/.hid/x.txt", "a/deep/er/x.txt", "b/x.tnt", "c/d.txt/in.bin"]
    user.write(dict.fromkeys(names, "") | {"main.py": "def run(): pass"})
    (user.folder / "a/link").symlink_to("../b")
    matches = (
        user.folder / name for name in glob.glob(pattern, root_dir=user.folder, recursive=True)
    )
    files = {f for match in matches for f in (match, *match.rglob("*")) if f.is_file()}
    expected = {"main.py", *(str(file.relative_to(user.folder)) for file in files)}
    assert paths(user.manifest(include=(pattern,))) == expected


@pytest.mark.parametrize("folder", [".", "my tools"])
def test_a_script_that_is_started_brings_its_imports_and_one_that_is_copied_none(user, folder):
    main = f"""
        import shutil, subprocess, sys
        def run():
            shutil.copy("snapshot.py", "copy.py")
            return subprocess.check_output([sys.executable, "-u", "{folder}/step.py"], text=True)
    """
    step = "if __name__ == '__main__':\n    import shapes; print(shapes.N)"
    user.write({"main.py": main, "snapshot.py": "import numpy"})
    user.write({f"{folder}/step.py": step, f"{folder}/shapes.py": "N = 3"})
    assert not user.manifest().requirements
    assert user.result("main:run") == "3\n"


def test_a_build_prints_three_notes_of_a_kind_and_inspect_all(user):
    reads = "".join(f"    open('/scratch/me/{number}.csv')\n" for number in range(10))
    said = user.write({"main.py": f"def run():\n{reads}"}).bundle("build", "main:run", "-o", "out")
    assert said.stderr.count("is expected on the host") == 3
    assert "lists 7 more" in said.stderr
    assert user.bundle("inspect", "out").stdout.count("is expected on the host") == 10
