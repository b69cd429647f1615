import pickle
from pathlib import Path

import pytest

from bundle_runner.formats.manifest import Entry, Parameter
from bundler import BundleError
from bundler.contents.arguments import Call, bind, misfit, read_value
from bundler.scan.source.outline import read_outline
from tests.support.user import codes

# def fit(data, /, lr, name: str = "", *, seed=0)
FIT = Entry(
    "train:fit",
    "(...)",
    (
        Parameter("data", "positional", True),
        Parameter("lr", "either", True),
        Parameter("name", "either", False, annotation="str"),
        Parameter("seed", "keyword", False),
    ),
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("8", 8),
        ("1e-3", 0.001),
        ("true", True),
        ("None", None),
        ('{"a": [1]}', {"a": [1]}),
        ("(1, 'b')", (1, "b")),
        ("resnet", "resnet"),
        ("007", "007"),
        ("3#4", "3#4"),
        ("2020-01-02", "2020-01-02"),
        ("", ""),
        ("__import__('os')", "__import__('os')"),
    ],
)
def test_values_are_json_then_literals_then_text(text, value):
    assert read_value(text) == value
    assert type(read_value(text)) is type(value)


def test_a_str_annotation_wins():
    assert bind(FIT, Call(texts={"name": "1.10", "lr": "1.10"})) == {"lr": 1.1, "name": "1.10"}


def read_as(annotation, text):
    outline = read_outline(f"def f(x: {annotation}): pass".encode())
    entry = Entry("m:f", "(x)", outline.definitions["f"].parameters)
    return bind(entry, Call(texts={"x": text}))["x"]


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        ("bool", "FALSE", False),
        ("'bool | None'", "yes", True),
        ("float", "1", 1.0),
        ("Annotated[bool, 'a, b']", "no", False),
        ("Annotated[Optional[float], Help('x')]", "1", 1.0),
        ("typing.Optional['float']", "1", 1.0),
        ("Union[None, float]", "null", None),
        ("int", "007", 7),
        ("int", "1e6", 1_000_000),
        ("int = None", "None", None),
        ("str", "None", "None"),
        ("pathlib.Path", "2024", Path("2024")),
        ("int | str", "abc", "abc"),
        ("list[int]", "[1]", [1]),
    ],
)
def test_an_annotation_gives_the_type(annotation, text, value):
    pickled = pickle.dumps(read_as(annotation, text))
    assert b"pathlib" not in pickled
    assert repr(pickle.loads(pickled)) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "text", "hint"),
    [
        ("int", "abc", "a whole number;"),
        ("int", "1.5", "a whole number;"),
        ("int", "true", "a whole number;"),
        ("int", "None", "a whole number;"),
        ("float | None", "fast", "a number, or None"),
        ("bool", "2", "true or false"),
        ("Path", "", "a path"),
    ],
)
def test_a_value_of_another_type_is_refused(annotation, text, hint):
    with pytest.raises(BundleError, match=r"--arg x is .* m:f annotates it") as caught:
        read_as(annotation, text)
    assert hint in caught.value.hint


def test_annotations_hold_at_the_build_and_for_overrides(user):
    main = """
        from pathlib import Path
        def run(p: Path, lr: float, debug: bool = True):
            return p.read_text(), repr(lr), debug
    """
    user.write({"main.py": main, "data/a": "A", "data/b": "B"})
    build = ["build", "main:run", "--arg", "p=data/a", "--arg", "lr=1", "-o", "b.bundle.tar.gz"]
    user.bundle(*build, "--scope", "minimal")
    assert user.result("b.bundle.tar.gz") == ["A", "1.0", True]
    user.bundle(*build, "--include", "data")
    assert user.result("b.bundle.tar.gz") == ["A", "1.0", True]
    overrides = ["--arg", "p=data/b", "--arg", "debug=no"]
    assert user.result("b.bundle.tar.gz", *overrides) == ["B", "1.0", False]
    assert "give a number" in user.refused("run", "b.bundle.tar.gz", "--arg", "lr=abc")


def test_a_function_object_has_its_annotations_too(user):
    done = user.script("""
        import bundler, pathlib, typing
        def f(a: pathlib.Path, b: typing.Optional[int], c: "float | None", d: list[int]): pass
        from bundler.contents.reader import BundleFile
        built = bundler.build(f, [1, 2, 3, 4])
        for p in BundleFile.open(built).manifest.entry.parameters:
            print(p.annotation, p.takes_none)
    """)
    assert done.stdout.splitlines() == ["Path False", "int True", "float True", "None False"]


def test_a_name_overrides_a_position():
    assert bind(FIT, Call([1, 2], texts={"lr": "3"})) == {0: 1, 1: 3}
    assert bind(FIT, Call(texts={"lr": "3", "data": "4"}), already=[0, 1]) == {0: 4, 1: 3}
    assert bind(FIT, Call([1, 2]), already=[0, "lr"]) == {0: 1, "lr": 2}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0], "needs lr"),
        ([0, "lr", "sead"], "did you mean 'seed'?"),
        ([0, 1, 2, 3], "takes 3 positional"),
    ],
)
def test_arguments_that_do_not_fit_are_named(given, expected):
    assert expected in str(misfit(FIT, given))


def test_a_decorator_may_change_the_signature_so_a_misfit_only_warns(user):
    main = "def inject(f): return lambda: f(1)\n@inject\ndef run(x): return x\ndef plain(x): pass"
    assert codes(user.write({"main.py": main}).manifest()) == ["signature"]
    assert user.result("main:run") == 1
    with pytest.raises(BundleError, match="needs x"):
        user.build("main:plain")


@pytest.mark.parametrize(
    ("default", "text", "value"),
    [
        *(("'1.9'", "1.10", "1.10"), ("'a'", "true", "true"), ("'a'", "'1'", "1")),
        *(("'a'", "None", None), ("False", "no", False), ("False", "auto", "auto")),
        *(("-0.1", "1", 1.0), ("1", "0.5", 0.5), ("None", "1.10", 1.1)),
    ],
)
def test_with_no_annotation_the_default_says_how_a_text_is_read(user, default, text, value):
    user.write({"main.py": f"def run(x={default}): pass"})
    built = user.json("build", "main:run", "--arg", f"x={text}")
    assert [each["summary"] for each in built["arguments"]] == [repr(value)]
