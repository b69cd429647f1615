import pytest

TRAIN = (
    "import json, sys\njson.dump([open(sys.argv[1]).read(), *sys.argv[2:]], open('seen.json', 'w'))"
)


def test_each_point_runs_the_command_with_its_values(user):
    sweep = """
        command: train.py data/{set}.dat --note={note} {layers} '${x}{{y}}'
        overrides: {note: "a b; echo $HOME", layers: [3.10, null, False]}
        sweep: {set: [small, large]}
    """
    user.write({"train.py": TRAIN, "sweep.yaml": sweep, ".gitignore": "*.dat"})
    user.write({"data/small.dat": "s", "data/large.dat": "l"})
    rows = user.json("sweep", "sweep.yaml", "--cluster", "local")["points"]
    assert [(row["set"], row["state"]) for row in rows] == [
        ("small", "succeeded"),
        ("large", "succeeded"),
    ]
    assert "data/large.dat" in user.json("status", rows[1]["job"])["entry"]
    user.bundle("pull", "sweep.yaml", "--to", "out")
    seen = (user.folder / "out" / rows[1]["point"] / "seen.json").read_text()
    assert seen == '["l", "--note=a b; echo $HOME", "3.10", "null", "False", "${x}{y}"]'
    assert "0 of 2 to submit" in user.bundle("sweep", "sweep.yaml", "--cluster", "local").stderr
    user.bundle("sweep", "sweep.yaml", "--debug", "0")
    assert (user.folder / "seen.json").read_text().startswith('["s"')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("command: python train.py {lrr}\nsweep: {lr: [1, 2]}", "{lrr}, which is no key"),
        ("command: python train.py\nsweep: {lr: [1, 2]}", "which the command does not use"),
        ("command: python train.py && ls", "no shell reads it"),
        ("command: python train.py $HOME", "no shell reads it"),
        ("command: [python, train.py, {lr}]", "a placeholder needs quotes"),
        ("command: python train.py\ntarget: train:main", "both a target and a command"),
        ("command: python {name}.py\nsweep: {name: [train, trian]}", "there is no file trian.py"),
    ],
)
def test_a_bad_command_is_named(user, text, expected):
    user.write({"train.py": TRAIN, "sweep.yaml": text})
    assert expected in user.refused("sweep", "sweep.yaml", "--cluster", "local", "--dry-run")
