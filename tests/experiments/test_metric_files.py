"""Files of metrics, as programs and people really write them."""

import json
import math
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundle_runner.formats import rundir
from bundle_runner.scripts import metric_files
from bundle_runner.scripts.metric_files import read_run
from tests.support import CHECKOUT

EVENTS = CHECKOUT / "fixtures/tensorboard"
LOSS = {"epoch": 2, "loss": 0.25}


def read(folder, files, patterns=("*",), is_whole=True, laid_out=None):
    (folder / "inputs.json").write_text(json.dumps({"files": laid_out or {}}))
    for age, (name, content) in enumerate(files.items()):
        (file := folder / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        os.utime(file, ns=(age, age))
    return read_run(str(folder), list(patterns), is_whole, 400)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "epoch,loss\n1,0.5\n2,0.25\n"),
        ("m.csv", "\ufeffepoch,loss\r\n1,0.5\r\n2,0.25"),
        ("m.csv", "epoch,loss\r1,0.5\r2,0.25\r"),
        ("m.csv", "sep=;\nepoch;loss\n1;0,5\n2;0,25\n;\n"),
        ("m.tsv", "epoch\tloss\n1\t.5\n2\t2.5e-1\n\n"),
        ("m.csv", "     epoch,      loss\n         1,       0.5\n         2,      0.25\n"),
        ("m.csv", ',epoch,loss,note\n0,1,0.5,"a,\nb"\n1,2,0.25,"a,\nb"\n'),
        ("m.csv", '#{"t_start": 1.5, "env_id": "A-v1"}\nepoch,loss\n1,0.5\n2,0.25\n'),
        ("m.csv", "epoch,loss\n1,0.5\n2,9\n3,9\nepoch,loss\n2,0.25\n"),
        ("m.csv", "epoch,loss\n1,\"tensor(0.5000, device='cuda:0')\"\n2,np.float64(0.25)\n"),
        ("m.csv", "epoch,loss,\n1,0.5,\n2,,\n2,0.25,\n"),
        ("m.txt", "# epoch loss\n1 0.5\n2 0.25\n"),
        ("m.txt", "epoch   loss\n    1    0.5\n    2   0.25\n"),
        ("log.txt", '{"epoch": 1, "loss": 0.5}\n\n{"epoch": 2, "loss": 0.25}'),
        (
            "m.jsonl",
            '\ufeff{"epoch": 1, "loss": "0.5"}\r\n{"epoch": 2, "loss": 0.25, "ok": true}\r\n',
        ),
        ("m.json", '[{"epoch": 1, "loss": 0.5},\n {"epoch": 2, "loss": 0.25}]'),
        ("m.json", '{\n "epoch": 1,\n "loss": 0.5\n}{\n "epoch": 2,\n "loss": 0.25\n}'),
        (
            "m.json",
            '{"columns": ["epoch", "loss"], "index": [0, 1], "data": [[1, 0.5], [2, 0.25]]}',
        ),
        ("m.json", '{"epoch": [1, 2], "loss": [0.5, 0.25], "model": "a"}'),
    ],
)
def test_each_form_of_a_log_reads_alike(tmp_path, name, text):
    found = read(tmp_path, {name: text})
    assert (found["values"], found["problems"]) == (LOSS, [])
    assert found["curves"] == {"loss": ["epoch", [(1, 0.5), (2, 0.25)]]}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"r.json": '{"test": {"acc": 0.9}, "n": null}'}, {"test.acc": 0.9}),
        ({"acc.json": "0.9"}, {"acc": 0.9}),
        ({"r.json": '{"f1": [0.1, 0.9]}'}, {"f1.last": 0.9}),
        ({"r.csv": "metric,value\nacc,0.9\nf1,80%\n"}, {"acc": 0.9, "f1": 80}),
        ({"r.csv": "class,f1\ncat,0.9\ndog,0.1\n"}, {"cat.f1": 0.9, "dog.f1": 0.1}),
        (
            {"r.csv": "epoch,split,loss\n1,train,4\n1,val,5\n2,train,2\n2,val,3\n"},
            {"epoch": 2, "train.loss": 2, "val.loss": 3},
        ),
        ({"train.csv": "loss\n1\n", "val.csv": "loss\n2\n"}, {"train.loss": 1, "val.loss": 2}),
        ({"fold0/r.json": '{"a": 1}', "fold1/r.json": '{"a": 2}'}, {"fold0.a": 1, "fold1.a": 2}),
        (
            {"r.csv": ",f1,n\n0,0.5,3\nmean,0.7,9\n"},
            {"0.f1": 0.5, "0.n": 3, "mean.f1": 0.7, "mean.n": 9},
        ),
        ({"r.csv": ",0\nacc,.9\nf1,.8\n"}, {"acc": 0.9, "f1": 0.8}),
        ({"r.csv": "epoch,a,eta\n1,5,1m\n2,4,9s\nfinal,3,0\n"}, {"epoch": 2, "a": 3}),
        ({"r.csv": "step,seed,a\n1,42,5\n2,43,4\n"}, {"step": 2, "seed": 43, "a": 4}),
        (
            {"r.csv": "a;b;c;d\n0,125;3.600;1 200,5;0.5\n"},
            {"a": 0.125, "b": 3600, "c": 1200.5, "d": 0.5},
        ),
        ({"r.csv": "a;b\n0.5;3.600\n"}, {"a": 0.5, "b": 3.6}),
        ({"r.csv": 'a,b\n1,"3,600"\n'}, {"a": 1, "b": 3600}),
        ({"r.csv": "acc,0.9\nf1,0.8\n"}, {"acc": 0.9, "f1": 0.8}),
        (
            {"r.txt": "model: a\ntest acc = 0.9\ntime: 0:01:12\nf1: 80%\n"},
            {"test acc": 0.9, "f1": 80},
        ),
        ({"r.csv": "fold,acc\n0,.7\n1,.8\n"}, {"fold_0.acc": 0.7, "fold_1.acc": 0.8}),
        ({"r.csv": "step,split,l\n1,a,4\n2,b,5\n3,a,2\n"}, {"step": 3, "a.l": 2, "b.l": 5}),
        ({"r.csv": "step,l,saved\n1,4,yes\n2,5,no\n"}, {"step": 2, "l": 5}),
        ({"r.csv": "step,a,b\n1,4,\n2,5,\n2,,9\n"}, {"step": 2, "a": 5, "b": 9}),
        ({"r.csv": 'a,b\n1,1\n"1,234.5",[0.3]\n'}, {"a": 1234.5, "b": 0.3}),
        (
            {"bs64/m.csv": "step,a\n10,0\n20,1\n", "bs32/m.csv": "step,a\n20,0\n40,2\n"},
            {"bs64.step": 20, "bs32.step": 40, "bs64.a": 1, "bs32.a": 2},
        ),
        ({"checkpoint-9/s.json": '{"a": 1}', "checkpoint-18/s.json": '{"a": 2}'}, {"a": 2}),
        ({"r.json": '{"loss": 2}', "log.csv": "loss\n3\n2\n"}, {"loss": 2}),
    ],
)
def test_no_number_passes_for_another(tmp_path, files, expected):
    assert read(tmp_path, files)["values"] == expected


def test_a_run_that_goes_on_in_a_new_file_has_one_curve(tmp_path):
    files = {
        "logs/version_0/metrics.csv": "step,loss\n1,9\n2,8\n3,7\n",
        "logs/version_1/metrics.csv": "step,loss\n3,6\n4,5\n",
        "out/10-00/r.json": '{"acc": 1}',
        "out/11-30/r.json": '{"acc": 2}',
    }
    found = read(tmp_path, files, laid_out={"out/10-00/r.json": rundir.RESUMED})
    assert found["values"] == {"step": 4, "loss": 5, "acc": 2}
    assert found["curves"]["loss"][1] == [(1, 9), (2, 8), (3, 6), (4, 5)]


@pytest.mark.parametrize(
    "text",
    [
        "step,loss\n0,.9\n1,.5\n2,\n3,\n",
        '[{"loss": 1}, {"loss": 2, "step": 1}, {"loss": null, "step": 2}, {"loss": null, "step": 3}]',
    ],
)
def test_a_run_that_has_diverged_does_not_show_its_last_good_loss(tmp_path, text):
    assert math.isnan(read(tmp_path, {"m.txt": text})["values"]["loss"])


def test_a_metric_that_only_the_last_row_lacks_is_named_and_left_out(tmp_path):
    found = read(tmp_path, {"m.csv": "epoch,loss,acc\n1,.5,.6\n2,.4,.7\n3,,.8\n"})
    assert found["values"] == {"epoch": 3, "acc": 0.8}
    assert found["problems"] == ["m.csv has no loss in its last row, which may stand for NaN"]


def test_what_the_laptop_had_in_a_file_is_not_the_jobs_result(user):
    code = "open('log.csv', 'a').write('1,0.5,\\n')"
    user.write({"t.py": code, "log.csv": "step,loss,test\n0,9,0.99\n"})
    assert user.json("run", "t.py", "--metrics", "log.csv")["metrics"] == {"step": 1, "loss": 0.5}


def test_steps_that_restart_in_each_epoch_give_way_to_the_epoch(tmp_path):
    found = read(tmp_path, {"m.csv": "epoch,step,loss\n0,0,9\n0,1,8\n1,0,7\n1,1,6\n"})
    assert found["curves"]["loss"] == ["epoch", [(0, 8), (1, 6)]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "epoch,loss\n2,0.25\n3,0.1"),
        ("m.jsonl", '{"epoch": 2, "loss": 0.25}\n{"epoch": 3, "lo'),
    ],
)
def test_a_half_written_line_is_left_for_later(tmp_path, name, text):
    found = read(tmp_path, {name: text}, is_whole=False)
    assert (found["values"], found["problems"]) == (LOSS, [])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("m.json", "{'loss': 1}", "m.json is not JSON in line 1"),
        ("m.jsonl", '{"a": 1}\noops\n{"a": 2}\n', "m.jsonl is not JSON in line 2"),
        ("m.csv", "a,b\n1,2".encode("utf-16"), "m.csv is not UTF-8 text"),
        ("m.csv", "1,2\n3,4\n", "m.csv has no first line with the columns' names"),
        ("m.csv", "a,b\n\n1,2,3\n", "m.csv is no table in line 3: it has 3 cells"),
        ("m.csv", "a,a\n1,2\n", "two columns are named a"),
        ("m.csv", "Results,,\na,b,c\n1,2,3\n", "line 2: a cell lies under no name"),
        ("m.csv", "train\nloss\n1\n", "has 'loss' among the numbers of train"),
        ("m.csv", "a\n2\ncrashed\n", "has 'crashed' among the numbers of a"),
        ("m.csv", "", "m.csv is empty"),
        ("m.json", '{"model": "a"}', "m.json holds no number"),
        ("m.json", "[" * 100_000, "m.json cannot be read"),
        ("events.out.tfevents.1", b"not a record of events", "is damaged at byte 0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_is_named_and_spoils_no_other(tmp_path, name, content, expected):
    found = read(tmp_path, {name: content, "good.json": '{"loss": NaN}'})
    assert math.isnan(found["values"].pop("loss"))
    assert (found["values"], [expected in each for each in found["problems"]]) == ({}, [True])


def test_only_outputs_that_match_are_read(tmp_path):
    files = {
        "conf.json": '{"lr": 1}',
        "a/runs/r.json": '{"a": 1}',
        "a/runs/m.pt": b"\0",
        "b.csv": "b\n1\n",
    }
    found = read(tmp_path, files, ["conf.json", "./runs/"], laid_out={"conf.json": [9, 0]})
    assert (found["values"], found["problems"]) == ({"a": 1}, [])


@pytest.mark.parametrize("writer", ["torch", "tensorflow"])
def test_tensorboards_files_give_their_scalars(tmp_path, writer):
    [file] = (EVENTS / writer).iterdir()
    data = file.read_bytes()
    found = read(tmp_path, {f"runs/{file.name}": data}, ["runs"])
    assert (found["values"], found["problems"]) == ({"train/loss": 0.1, "count": -3}, [])
    assert found["curves"]["train/loss"] == ["step", [(0, 1), (100, 0.5), (100_000, 0.1)]]
    assert read(tmp_path, {f"runs/{file.name}": data[:-5]}, is_whole=False)["problems"] == []


def test_a_long_curve_is_thinned_and_keeps_its_ends(tmp_path):
    text = "step,loss\n" + "".join(f"{n},{n}\n" for n in range(5000))
    _, points = read(tmp_path, {"m.csv": text})["curves"]["loss"]
    assert (len(points), points[0], points[-1]) == (400, (0, 0), (4999, 4999))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("1a.", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["step", "a", "value", ""]), inner)
    ),
    max_leaves=12,
)


@given(
    st.one_of(JSON.map(json.dumps), st.text('step,;\t "#\r\n1a{[', max_size=40)),
    st.binary(max_size=30),
    st.booleans(),
)
def test_no_content_ends_the_reader(tmp_path_factory, text, event, is_whole):
    length = struct.pack("<Q", len(event))
    record = length + struct.pack("<I", metric_files._masked_crc32c(length)) + event + bytes(4)
    found = read(tmp_path_factory.mktemp("m"), {"m": text, "tfevents": record}, is_whole=is_whole)
    assert all(type(value) in (int, float) for value in found["values"].values())


def test_the_script_has_the_names_of_the_run_directory():
    ours = (metric_files.INPUTS, metric_files.WORK, metric_files.POINT, tuple(metric_files.RESUMED))
    assert ours == (rundir.INPUTS, rundir.WORK, rundir.POINT, rundir.RESUMED)
    assert (metric_files.BACKUP, metric_files.BACKUP_RECORD) == (
        rundir.BACKUP,
        rundir.BACKUP_RECORD,
    )
    assert rundir.outputs_of_point(metric_files.NOT_OUTPUTS) == ["trials", rundir.POINT_CONFIG]
