"""`@frozen` behaves as `@dataclass(frozen=True)` does."""

import copy
from dataclasses import FrozenInstanceError, dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundle_runner.frozen import frozen


def declared_with(decorator):
    @decorator
    class Base:
        a: int
        b: int = field(default=2, compare=False)

    @decorator
    class Record(Base):
        c: tuple = field(default_factory=tuple, repr=False)
        d: int = field(kw_only=True)

        def __post_init__(self):
            if self.a == 0:
                raise ValueError

    return Record


OURS, STANDARD = declared_with(frozen), declared_with(dataclass(frozen=True))
VALUES = st.integers(0, 2)
CALLS = st.tuples(st.lists(VALUES, max_size=4), st.dictionaries(st.sampled_from("abcde"), VALUES))


def seen_in(kind, arguments, keywords):
    try:
        made = kind(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        return type(error)
    others = [replace(made, **{name: 1}) for name in "abcd"]
    alike = [(other == made, hash(other) == hash(made)) for other in others]
    return list(vars(made).items()), repr(made), alike, copy.deepcopy(made) == made, made == ()


@given(call=CALLS, with_required=st.booleans())
def test_any_call_makes_the_same_record_or_the_same_error(call, with_required):
    arguments, keywords = call
    keywords = {"d": 1} | keywords if with_required else keywords
    assert seen_in(OURS, arguments, keywords) == seen_in(STANDARD, arguments, keywords)


def test_a_field_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        OURS(1, d=1).a = 2
    with pytest.raises(FrozenInstanceError):
        del OURS(1, d=1).a
