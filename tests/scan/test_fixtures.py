"""Each small project builds without a warning, carries nothing unused, and runs as at home."""

import pytest

from tests.support.user import direct_pins, paths

DIRECT_PINS = {
    "branches": {"PyYAML"},
    "data": set(),
    "dynamic": {"attrs"},
    "hidden": {"pandas", "openpyxl"},
    "lazy": set(),
    "namespace": set(),
    "reexport": set(),
    "relative": set(),
    "renamed_dists": {"attrs", "PyYAML", "python-dateutil"},
    "shadowing": set(),
    "src_layout": set(),
    "star": set(),
    "sys_path": set(),
}
NOT_NEEDED = ("unused", "earlier", "on_windows", "pyproject")


@pytest.mark.parametrize("name", DIRECT_PINS)
def test_runs_in_a_clean_venv_as_at_home(user, name):
    user.copy(name)
    files = [file for file in user.folder.rglob("*") if file.is_file()]
    needed = {str(f.relative_to(user.folder)) for f in files if f.stem not in NOT_NEEDED}

    bundle = user.build(output="b.tar.gz")

    assert bundle.manifest.warnings == ()
    assert {source.place for source in bundle.manifest.sources} == needed
    assert direct_pins(bundle.manifest) == DIRECT_PINS[name]
    assert user.result("b.tar.gz") == user.directly()


def test_sources_lie_at_their_import_paths(user):
    manifest = user.copy("src_layout").manifest()
    assert paths(manifest) == {
        "main.py",
        "demo/__init__.py",
        "demo/steps.py",
        "data/note.txt",
        "settings.txt",
    }


def test_encodings_and_linked_folders(user, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/tool.py").write_text("NAME = 'linked'")
    (user.folder / "linked").symlink_to(tmp_path / "elsewhere")
    user.write(
        {
            "main.py": b"\xef\xbb\xbfimport latin, linked.tool\r\n"
            b"def run():\r\n    return latin.WORD, linked.tool.NAME\r\n",
            "latin.py": "# -*- coding: latin-1 -*-\nWORD = 'été'\n".encode("latin-1"),
        }
    )
    assert user.result("main:run") == ["été", "linked"]
    assert user.result("main:run", "--slim") == ["été", "linked"]


def test_relative_paths_that_lead_out_of_the_project_resolve(user):
    user.write(
        {
            "../common/shared.py": "NAME = 'shared'",
            "../data/x.txt": "above",
            "main.py": """
                import sys
                sys.path.append("../common")
                import shared
                def run():
                    return shared.NAME, open("../data/x.txt").read()
            """,
        }
    )
    assert user.result("main:run") == ["shared", "above"]


def test_the_job_starts_in_the_subfolder_that_it_was_built_in(user):
    user.write({"pyproject.toml": "", "lib.py": "X = 1", "sub/in.txt": "here"})
    user.write({"sub/main.py": "import lib\ndef run(): return lib.X, open('in.txt').read()"})
    user.folder /= "sub"
    assert user.result("main:run") == [1, "here"]
