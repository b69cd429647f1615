import pytest

from bundle_runner.formats.manifest import Entry, Parameter
from bundler import BundleError
from bundler.archive.arguments import Call, bind, misfit, read_value
from tests.support.user import codes

# def fit(data, /, lr, name: str = "", *, seed=0)
FIT = Entry(
    "train:fit",
    "(...)",
    (
        Parameter("data", "positional", True),
        Parameter("lr", "either", True),
        Parameter("name", "either", False, is_text=True),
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
