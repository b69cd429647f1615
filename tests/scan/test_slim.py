from tests.support.user import direct_pins, paths


def test_it_drops_what_cannot_be_reached_and_keeps_side_effects(user):
    manifest = user.copy("slim").manifest(slim=True)
    assert direct_pins(manifest) == {"PyYAML"}
    assert paths(manifest) == {"main.py", "registry.py", "registered.py"}
    assert user.result("main:run", "--slim") == user.directly()


def test_line_numbers_are_kept(user):
    lines = (user.copy("slim").folder / "main.py").read_text().splitlines()
    error = user.json("run", "main:fail", "--slim", expect=1)["error"]
    assert f'File "main.py", line {len(lines)}, in fail' in error["traceback"]


def test_the_default_says_what_slim_would_drop(user):
    [note] = user.copy("slim").manifest().notes
    assert note.code == "slim-would-drop"
    assert "attrs, pandas" in note.message
    assert "PyYAML" not in note.message


def test_one_import_of_several_can_go(user):
    user.write(
        {
            "main.py": "import attr, yaml as y, pandas\ndef run(): return y.safe_load('1')\ndef other(): attr"
        }
    )
    manifest = user.manifest(slim=True)
    assert direct_pins(manifest) == {"PyYAML"}
    assert user.result("main:run", "--slim") == 1


def test_a_marked_import_and_a_configuring_call_stay(user):
    main = "import attr  # noqa: F401\nimport yaml\nyaml.warnings({})\ndef run(): pass"
    assert direct_pins(user.write({"main.py": main}).manifest(slim=True)) == {"attrs", "PyYAML"}


def test_subclasses_of_a_kept_class_stay(user):
    main = "class Base: pass\nclass A(Base): pass\ndef run(): return [c.__name__ for c in Base.__subclasses__()]"
    assert user.write({"main.py": main}).result("main:run", "--slim") == ["A"]


def test_reflection_or_an_import_cycle_keeps_the_file_whole(user):
    user.write({"main.py": "def helper(): return 1\ndef run(): return globals()['helper']()"})
    assert user.result("main:run", "--slim") == 1
    user.write(
        {
            "main.py": "import other\nX = 2\ndef run(): return other.x()",
            "other.py": "def x():\n    import main\n    return main.X",
        }
    )
    assert user.result("main:run", "--slim") == 2


def test_a_global_that_is_set_or_read_out_of_sight_stays(user):
    main = """
        "The docstring."
        import pandas as pd
        Z = None
        LIMIT = 1
        def init():
            global Z
            Z = 4
        done = init()
        def run(): return Z, len(pd.DataFrame({"a": [1, 2]}).query("a > @LIMIT")), __doc__
    """
    assert user.write({"main.py": main}).result("main:run", "--slim") == [4, 1, "The docstring."]
