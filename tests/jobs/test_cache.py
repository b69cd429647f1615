"""`--cache` answers only for what is unchanged."""

import io
import os
import pickle
import shutil
import subprocess
import sys
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bundle_runner.formats.journal import INITIALIZER, Order
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.launch.cache_keys import key_of
from bundler.launch.history import order_of
from bundler.launch.request import Orders
from bundler.serialize.fingerprint import fingerprint

COUNTING = """
    import os, time
    def run(x=1, gate=None):
        open(f"{os.environ['CALLS']}/{x} {time.time_ns()}", "w").close()
        while gate and not os.path.exists(gate):
            time.sleep(0.05)
        return 1 / x
"""
LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(-2, 2), st.sampled_from([0.0, -0.0, 1.0, "", "1", b"1"])
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.frozensets(LEAVES, max_size=3),
        st.dictionaries(LEAVES, inner, max_size=3),
        st.builds(SimpleNamespace, field=inner),
    ),
    max_leaves=5,
)


def print_of(value):
    return fingerprint(io.BytesIO(pickle.dumps(value, 5)))


def spelled(value):
    if isinstance(value, frozenset):
        return ["frozenset", *sorted(map(repr, value))]
    if isinstance(value, (list, tuple, dict, SimpleNamespace)):
        table = vars(value) if isinstance(value, SimpleNamespace) else value
        parts = table.items() if isinstance(table, dict) else table
        return [type(value).__name__, *map(spelled, parts)]
    return repr(value)


@settings(max_examples=300)
@given(VALUES, VALUES)
def test_values_share_a_fingerprint_only_if_they_are_alike(first, second):
    assert (print_of(first) == print_of(second)) == (spelled(first) == spelled(second))


def test_a_container_of_one_item_has_a_fingerprint():
    assert print_of(deque([1])) == print_of(deque([1])) != print_of(deque([2]))


def test_a_fingerprint_sees_sharing_and_a_state_that_a_function_sets():
    class Filled:
        def __init__(self, state):
            self.state = state

        def __reduce__(self):
            return dict, (), self.state, None, None, print

    assert print_of([[1]] * 2) != print_of([[1], [1]])
    assert print_of(Filled(1)) != print_of(Filled(2))


def test_a_fingerprint_is_the_same_in_every_process():
    code = (
        "import io, pickle, pathlib; from bundler.serialize.fingerprint import fingerprint\n"
        "words = set('abcdefgh'); data = pickle.dumps([words, set(map(pathlib.Path, words))], 5)\n"
        "print(data.hex(), fingerprint(io.BytesIO(data)))"
    )
    outputs = (
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    )
    pickles, prints = zip(*map(bytes.split, outputs), strict=True)
    assert (len(set(pickles)), len(set(prints))) == (2, 1)


INPUTS = {
    "helper": ("K = 1", "K = 2"),
    "import": ("", "import attr", "import yaml"),
    "config": ("a", "b"),
    "data": ("a", "b"),
    "argument": (1, 1.0, True, "1", [1], (1,)),
    "override": ({}, {"x": 5}),
    "secret": ("first-secret", "second-secret"),
    "resources": (
        *({}, {"env": {"A": "1"}}, {"env": {"A": "2"}}, {"cpus": 2}, {"gpus": 1}),
        *({"modules": ("cuda",)}, {"ray": True}, {"image": "docker://a"}),
    ),
}
CHOICES = st.fixed_dictionaries({k: st.integers(0, len(v) - 1) for k, v in INPUTS.items()})


def key_for(user, choice):
    chosen = {name: INPUTS[name][index] for name, index in choice.items()}
    main = f"import helper\n{chosen['import']}\ndef run(x): return open('config.txt')"
    files = {"main.py": main, "helper.py": chosen["helper"], "config.txt": chosen["config"]}
    bundle = user.write({**files, "big/set": chosen["data"]}).build(
        kwargs={"x": chosen["argument"]}, data=("big",)
    )
    project = replace(Project.around(user.folder), given_variables={"KEY": chosen["secret"]})
    resources = Resources(secrets=("KEY",), **chosen["resources"])
    return key_of(
        user.described(bundle, None, project, given=resources, overrides=chosen["override"])
    )


@pytest.mark.parametrize("changed", INPUTS)
@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(choice=CHOICES, step=st.integers(0, 10))
def test_any_change_misses(user, changed, choice, step):
    count = len(INPUTS[changed])
    other = choice | {changed: (choice[changed] + 1 + step % (count - 1)) % count}
    before = key_for(user, choice)
    assert key_for(user, other) != before == key_for(user, choice)


@pytest.fixture
def calls(user, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    user.write({"main.py": COUNTING})
    (tmp_path / "calls").mkdir()
    return lambda: sorted(name.split()[0] for name in os.listdir(tmp_path / "calls"))


def test_a_success_is_given_again_and_a_failure_or_a_purged_result_is_not(user, calls):
    first = user.json("run", "main:run", "--cache")
    again = user.write({"unreached.py": "1"}).bundle("run", "main:run", "--cache", "--time", "1h")
    assert (again.stdout, calls()) == ("1.0\n", ["1"])
    assert f"nothing has changed since job {first['job']}" in again.stderr
    os.unlink(f"{first['folder']}/calls/0/result.pkl")
    second = user.json("run", "main:run", "--cache")
    shutil.rmtree(second["folder"])
    assert user.result("main:run", "--cache") == 1
    for _ in range(2):
        user.bundle("run", "main:run", "--arg", "x=0", "--cache", expect=1)
    assert calls() == ["0", "0", "1", "1", "1"]
    assert "--mount" in user.refused("run", "main:run", "--cache", "--mount", "a=/tmp")


def test_a_purged_output_or_a_changed_file_of_the_host_misses(user, tmp_path):
    outside = tmp_path / "outside.txt"
    outside.write_text("1")
    code = f"def run():\n    open('out.txt', 'w')\n    return open({str(outside)!r}).read()"
    first = user.write({"main.py": code}).json("run", "main:run", "--cache")
    assert user.json("run", "main:run", "--cache")["job"] == first["job"]
    os.unlink(f"{first['folder']}/calls/0/work/out.txt")
    assert user.json("run", "main:run", "--cache")["job"] != first["job"]
    outside.write_text("22")
    assert user.result("main:run", "--cache") == "22"


def test_equal_calls_of_a_map_each_have_their_own_result(user):
    script = """
        import os, bundler
        draw = bundler.remote(lambda _: os.urandom(8), cache=True)
        two, three = (list(draw.map([0] * n, calls_per_job=n)) for n in (2, 3))
        print(three[:2] == two, len(set(three)))
        exec("def index(_): return bundler.context().task_index")
        index = bundler.remote(index, cache=True)
        print(*(list(index.map(letters)) for letters in ("ab", "ba")))
    """
    assert user.script(script).stdout == "True 3\n[0, 1] [0, 1]\n"


def test_a_retry_with_another_secret_is_no_answer_for_the_first(user):
    user.write({"main.py": "import os\ndef run(): return 1 / int(os.environ['KEY'])"})
    flags = ("run", "main:run", "--cache", "--secret", "KEY")
    job = user.json(*flags, env={"KEY": "0"}, expect=1)["job"]
    assert user.json("retry", job, env={"KEY": "2"})["result"] == 0.5
    user.bundle(*flags, env={"KEY": "0"}, expect=1)


def test_an_initializer_counts_for_every_call(user):
    def key_after(setting):
        first = order_of(Order(INITIALIZER), None, [pickle.dumps(setting)])
        orders = [order_of(Order(call), None, [pickle.dumps(call)]) for call in range(2)]
        return key_of(user.described(bundle, orders=Orders([first + orders[0], orders[1]])))

    bundle = user.write({"main.py": "def run(): pass"}).build()
    assert key_after("a").shared != key_after("b").shared


def test_a_job_that_is_still_going_is_attached_to(user, calls, tmp_path):
    flags = ("run", "main:run", "--arg", f"gate={tmp_path}/gate", "--cache", "--detach")
    [job] = {user.json(*flags)["job"] for _ in range(2)}
    (tmp_path / "gate").touch()
    assert (user.json("result", job)["result"], calls()) == (1, ["1"])


def test_each_call_of_a_map_is_cached_across_processes(user, calls):
    script = """
        import bundler, dataclasses, os, main
        WORDS = set("abcdef")
        @dataclasses.dataclass
        class Answer:
            value: float
            padding: bytes = dataclasses.field(repr=False)
        @bundler.remote(cache=True, cluster="local")
        def inverse(x, unused=Answer(0, b"")):
            return Answer(main.run(x) * len(WORDS), bytes(100_000 * (x == 2)))
        answers = inverse.map(eval(os.environ["POINTS"]), calls_per_job=int(os.environ["PACKED"]))
        assert bundler.remote(len, cluster="local")(answers) == len(answers)
        print([each.value for each in answers if isinstance(each, Answer)], answers.status())
    """

    def run(points, packed=1):
        done = user.script(script, env={"POINTS": repr(points), "PACKED": str(packed)})
        assert done.stdout.startswith(str([6 / x for x in points]))
        return done.stderr

    assert "cache" not in run([1, 2])
    assert "2 of 4 calls" in run([2, 1, 3, 4])
    assert "3 of 4 calls" in run([4, 3, 2, 6], packed=2)
    assert "2 of 2 calls" in run([6, 1])
    assert "nothing has changed" in run([6, 1])
    assert calls() == ["1", "2", "3", "4", "6"]
    assert {job["state"] for job in user.json("jobs")["jobs"]} == {"succeeded"}


def test_equal_ships_at_once_make_one_call_and_a_corrected_limit_makes_a_new_job(user, tmp_path):
    (calls := tmp_path / "calls").mkdir()
    flags = ("--cache", "--setenv", f"CALLS={calls}", "--arg", f"gate={tmp_path}/gate", "--detach")
    user.write({"main.py": COUNTING})
    ships = [user.start("run", "main:run", *flags, "--time", "9m") for _ in range(4)]
    [job] = {ship.communicate()[0].strip() for ship in ships}
    other = user.json("run", "main:run", *flags, "--time", "8m")["job"]
    assert user.json("run", "main:run", *flags, "--time", "9m")["job"] == job != other
    (tmp_path / "gate").touch()
    user.bundle("result", job, other)
    assert len(os.listdir(calls)) == 2
