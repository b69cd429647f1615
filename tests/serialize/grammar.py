"""Writes scripts of definitions, branches, redefinitions, mutations, closures and decorators.

Few names are used, so that they are often bound again. Each of `NUMBERS` is an int, each of
`FUNCTIONS` takes and gives one, and each of `CLASSES` has `make()`, whose instances have `value`.
"""

import random
import textwrap

NUMBERS, LISTS, FUNCTIONS, CLASSES, OBJECTS = "KL", "XY", "fgh", "AB", "op"

LIBRARY = """
import functools, os

RATE = 1
OPTIONS = dict(environment="test", size=2)
PLACES = {"home": os.getcwd(), "size": 3}
REGISTRY = []

class Settings:
    size = 4

class State:
    def __init__(self):
        self.size = 5

class Unset:
    pass

class Registered:
    def __init_subclass__(cls, weight=0):
        cls.weight = weight + cls.size

STATE, UNSET = State(), Unset()

def set_rate(rate):
    global RATE
    RATE = rate

@functools.lru_cache(4)
def first_rate(x):
    return [RATE + x]

def step(x):
    return x + 1

def total(x=UNSET, state=STATE):
    sizes = OPTIONS["size"] + PLACES["size"] + Settings.size + state.size + len(REGISTRY)
    return step(RATE * sizes) + (100 if x is UNSET else x)
"""

HEADER = """
import abc, collections, dataclasses, decimal, enum, functools, random, typing
import attrs, numpy, pydantic
import library
from library import OPTIONS, STATE, UNSET
T = typing.TypeVar("T")
K, L = 1, 2
X, Y = [1], [2]
WHOLE = numpy.arange(6)
PART = WHOLE[1::2]
random.seed(0)
numpy.random.seed(0)
def f(x): return x
g = h = f
class A:
    value = 0
    @classmethod
    def make(cls): return cls()
B = A
o = p = A()
def plus(n):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(x): return function(x) + n + K
        return wrapper
    return decorate
def counted(kind):
    X.append(len(X))
    return kind
"""

MAKE = "    @classmethod\n    def make(cls): return cls()"
DEFINITIONS = [
    "{number} = {e}",
    "{number} += {n}",
    "{list} = [{e}, {n}]",
    "{list} = {list2}",
    "{object} = {kind}.make()",
    "def {function}(x): return x + {e}",
    "def {function}(x, y={e}, *, z={list}): return x + y + sum(z)",
    "{function} = lambda x: x * {n} + {e}",
    "{function} = [lambda x: x + {n}, lambda x: x - {n}][{bit}]",
    "{function} = [lambda x, i=i: x + i for i in range(3)][{bit}]",
    "{function} = functools.partial(lambda a, x: a + x, {e})",
    "{function} = plus({n})({function2})",
    "@plus({n})\ndef {function}(x: int) -> int:\n    'Text.'\n    return x + {e}",
    "@functools.cache\ndef {function}(x): return x + {n}",
    "@functools.cache\ndef {function}(x): return x + {number}",
    "def {function}(x):\n    PART[0] += 1\n    return x + int(WHOLE.sum())",
    "def {function}(x):\n    global {number}\n    {number} += 1\n    return x + {number}",
    "def {function}(x):\n    {list}.append(x)\n    return len({list2})",
    "def {function}(x): return eval('x + {number}')",
    "def {function}(x):\n    class Local:\n        {number} = {number} + x\n    return Local.{number}",
    "def outer(n):\n    def add(x):\n        nonlocal n\n        n += x\n        return n\n"
    "    return add, lambda x: n + x\n{function}, {function2} = outer({e})",
    "def outer(n):\n    def down(x): return n if x <= 0 else down(x - 7)\n    return down\n"
    "{function} = outer({n})",
    "class {kind}:\n    value = {e}\n" + MAKE,
    "@counted\nclass {kind}:\n    value = {e}\n" + MAKE,
    "class {kind}:\n    def __init__(self, value={e}): self.value = value + {number}\n" + MAKE,
    "class {kind}:\n    __slots__ = ('value',)\n    def __init__(self): self.value = {n}\n" + MAKE,
    "class {kind}(abc.ABC):\n    @property\n    def value(self): return {number} + {n}\n" + MAKE,
    "class Base:\n    def get(self): return {n}\nclass {kind}(Base):\n    @property\n"
    "    def value(self): return super().get() + {number}\n" + MAKE,
    "class {kind}(library.Registered, weight={n}):\n    size = {e}\n"
    "    value = property(lambda self: self.weight)\n" + MAKE,
    "class Meta(type):\n    def __init__(cls, *_): X.append({n})\n"
    "class {kind}(metaclass=Meta):\n    value = {n}\n" + MAKE,
    "@dataclasses.dataclass\nclass {kind}:\n    value: int = {e}\n{kind}.make = {kind}",
    "@dataclasses.dataclass(frozen=True)\nclass {kind}(typing.Generic[T]):\n"
    "    value: T = dataclasses.field(default_factory=lambda: {number})\n" + MAKE,
    "@attrs.define\nclass {kind}:\n    value: int = {e}\n" + MAKE,
    "@attrs.define(slots=False)\nclass {kind}:\n    value: int = {e}\n{kind}.make = {kind}",
    "class {kind}(pydantic.BaseModel):\n    value: int = {e}\n" + MAKE,
    "class {kind}(pydantic.BaseModel):\n    value: int = {e}\n{kind}.make = {kind}",
    "class {kind}(enum.Enum):\n    ONE = {e}\n{kind}.make = functools.partial(getattr, {kind}, 'ONE')",
    "class {kind}(typing.NamedTuple):\n    value: int = {e}\n{kind}.make = {kind}",
    "{kind} = collections.namedtuple('{kind}', 'value', defaults=[{e}])\n{kind}.make = {kind}",
    "{kind} = type('Made', (), dict(value={e}))\n{kind}.make = {kind}",
    "def outer(n):\n    @dataclasses.dataclass\n    class Local:\n        value: int = n\n"
    "    Local.make = Local\n    return Local\n{kind} = outer({e})",
    "{kind} = {kind2}",
]
MUTATIONS = [
    "{list}.append({e})",
    "{list}[0] = {e}",
    "{function}({n})",
    "{kind}.extra = {e}",
    "library.RATE = {e}",
    "library.set_rate({e})",
    "library.OPTIONS['size'] = {e}",
    "OPTIONS.update(size={n})",
    "library.PLACES['size'] = {e}",
    "library.Settings.size = {e}",
    "library.REGISTRY.append({function})",
    "STATE.size = {e}",
    "library.step = plus({n})(library.step)",
    "library.first_rate({bit})[0] += {bit}",
    "library.first_rate.cache_clear()",
    "PART = WHOLE[{bit}:]",
    "WHOLE[{bit}] = {n}",
    "random.seed({e})",
    "numpy.random.seed({n})",
    "random.random(), numpy.random.rand()",
    "decimal.getcontext().prec = {n}",
    "numpy.seterr(divide=['raise', 'ignore'][{bit}])",
]
BLOCKS = [
    "if {condition}:\n{block}\nelse:\n{block2}",
    "if {condition}:\n{block}",
    "for _ in range({bit} + 1):\n{block}",
    "try:\n{block}\n    {number} // {bit}\nexcept ZeroDivisionError:\n{block2}",
]
CHECKS = [
    "check(lambda: [{e}, {e2}])",
    "check({function}, {n})",
    "check(lambda a: [a({n}), {e}, a(1)], {function})",
    "check(lambda a: [a.value, isinstance(a, {kind}), {e}], {object})",
    "check(lambda a: [a.append(1), sum({list2})], {list})",
    "check(lambda a: [library.total(a), library.total(UNSET), OPTIONS, STATE.size], UNSET)",
    "check(library.total)",
    "check(lambda: [{kind}.make(), {object}, getattr({kind2}, 'extra', None)])",
    "check(lambda: [{function}.__doc__, getattr({function}, '__annotations__', None)])",
    "check(lambda: [random.random(), numpy.random.rand(), {e}])",
    "check_map(lambda x: [{function}(x), {e}], [{n}, {n}, 3])",
    "check_executor(lambda x: [{function}(x), {e}], {n})",
]
TERMS = [
    *("{n}", "{n}", "{number}", "{number} * {n}", "sum({list})", "{object}.value"),
    *("{function}({n})", "{kind}.make().value", "library.total(0)"),
    *("library.first_rate({bit})[0]", "int(WHOLE.sum())", "len(numpy.geterr()['divide'])"),
    "len(str(decimal.Decimal(1) / 3))",
]


class Writer(dict):
    """Fills in a template. A field has one value throughout it."""

    def __init__(self, choices, depth=0):
        self.choices, self.depth = choices, depth

    def __missing__(self, field):
        self[field] = self.fill(field.rstrip("2"))
        return self[field]

    def fill(self, field):
        names = {"number": NUMBERS, "list": LISTS, "function": FUNCTIONS, "kind": CLASSES}
        simple = {**names, "object": OBJECTS, "n": range(1, 50), "bit": (0, 1)}
        if field in simple:
            return self.choices.choice(simple[field])
        if field == "e":
            return self.one_of(TERMS)
        if field == "condition":
            return self.one_of(["{number} % 2", "{bit}", "len({list}) > 2"])
        return textwrap.indent(self.statements(self.choices.randint(1, 2)), "    ")

    def one_of(self, templates):
        return self.choices.choice(templates).format_map(Writer(self.choices, self.depth + 1))

    def statements(self, count):
        weights = (6, 3, 2 if self.depth < 2 else 0)
        kinds = self.choices.choices((DEFINITIONS, MUTATIONS, BLOCKS), weights, k=count)
        return "\n".join(map(self.one_of, kinds))


def script(seed):
    """Each check has statements after it too, which have not run by then."""
    writer = Writer(random.Random(seed))
    first, second = writer.one_of(CHECKS), writer.one_of(CHECKS)
    if first.startswith("check_executor"):  # Its worker has the same function's earlier state.
        first, second = first.replace("(lambda", "(kept := lambda", 1), "check_executor(kept, 1)"
    parts = [writer.statements(8), first, writer.statements(4), second, writer.statements(3)]
    return "\n".join([HEADER, *parts, ""])
