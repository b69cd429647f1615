"""What a sweep's file means, and what is said of one that is wrong. Nothing is submitted."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundle_runner.errors import BundleError
from bundler.config.project import Project
from bundler.scan.modules.environment import running_environment
from bundler.sweeps.points import _name, points_of
from bundler.sweeps.study import Setting, read_study
from bundler.sweeps.tables import Table

BASE = {
    "plain.yaml": "lr: 0.1\nmodel: {depth: 2, sizes: [1, 2]}\nlabel: x",
    "conf/config.yaml": "defaults: [{model: small}, _self_]\nlr: 0.1\ntwice: ${lr}\nmine: ${shout:a}",
    "conf/model/small.yaml": "width: 1",
    "conf/model/large.yaml": "width: 9",
    "conf/extra/more.yaml": "flag: true",
}


def points(user, text, *overrides, name="s.yaml"):
    user.write(
        {path: content for path, content in BASE.items() if not (user.folder / path).exists()}
        | {name: text}
    )
    project = Project.around(user.folder)
    return points_of(
        read_study(user.folder / name, overrides, project), project, running_environment()
    )


def test_axes_multiply_with_each_other_and_with_runs(user):
    found = points(
        user,
        """
        target: t:f
        config: plain.yaml
        env: {A: true, B: false, C: 1.10}
        resources: &small {time: 12:00:00, mem: 1G}
        sweep:
          lr: [1e-3, 1]
          model: {depth: [3]}
        runs:
          - name: a
          - name: b
            overrides: {model.sizes.1: 007, +new.key: "no"}
            resources: {<<: *small, mem: 2G}
            sweep: {resources.gpus: [0, 2]}
    """,
    )
    assert [each.point.name for each in found[:3]] == [
        "a_sweep_lr_0.001_model.depth_3",
        "a_sweep_lr_1_model.depth_3",
        "b_sweep_lr_0.001_model.depth_3_resources.gpus_0",
    ]
    assert len(found) == 6
    last = found[-1]
    assert last.point.values == {
        "lr": 1,
        "model": {"depth": 3, "sizes": [1, "007"]},
        "label": "x",
        "new": {"key": "no"},
    }
    assert (last.resources.seconds, last.resources.mem, last.resources.gpus) == (43200, "2G", 2)
    assert last.resources.env == {"A": "1", "B": "0", "C": "1.10"}


def test_yaml_values_keep_their_text_and_merged_keys_come_first(user):
    text = """
        target: t:f
        config:
          base: &base {x: 1}
          merged: {y: 2, <<: *base}
          values: [.5e3, 0x1F, 2024-01-01, !!str 1, "2", &three 3, *three]
          1.10: {tight:[1]}
    """
    [only] = points(user, text)
    assert list(only.point.values["merged"]) == ["x", "y"]
    assert only.point.values["values"] == [500.0, "0x1F", "2024-01-01", "1", "2", 3, 3]
    assert only.point.values["1.10"] == {"tight": [1]}


def test_anchors_cannot_multiply_a_file_without_bound(user):
    lines = [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(9)]
    with pytest.raises(BundleError, match="over 100,000 values"):
        points(user, "\n".join(["a0: &a0 1", *lines]))


def test_the_command_line_has_the_last_word(user):
    text = "target: t:f\nconfig: plain.yaml\nsweep: {lr: [1, 2]}\nruns: [{name: a, overrides: {label: y}, resources: {cpus: 1}}]"
    found = points(
        user,
        text,
        "lr=1e-2",
        "label=a: b #c",
        "sweep.model.depth=[5,6]",
        "resources.cpus=3",
        "target=u:g",
        "env.V=1.50",
    )
    assert [(each.point.values["lr"], each.point.values["model"]["depth"]) for each in found] == [
        (0.01, 5),
        (0.01, 6),
    ]
    assert (found[0].point.values["label"], found[0].point.target) == ("a: b #c", "u:g")
    assert (found[0].resources.cpus, found[0].resources.env) == (3, {"V": "1.50"})


def test_hydra_composes_groups_and_leaves_interpolation_to_the_job(user):
    found = points(
        user,
        "target: t:f\nconfig: conf/config.yaml\ngroups: {extra: more}\nsweep: {model: [small, large]}",
    )
    assert [each.point.values["model"]["width"] for each in found] == [1, 9]
    assert (found[0].point.values["extra"], found[0].point.values["mine"]) == (
        {"flag": True},
        "${shout:a}",
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.toml", 'target = "t:f"\n[resources]\ntime = 12:00:00\n[sweep]\nlr = [1e-3, 2]'),
        (
            "s.json",
            '{"target": "t:f",\n\t"resources": {"time": "12h"}, "sweep": {"lr": [1e-3, 2]}}',
        ),
    ],
)
def test_toml_and_json(user, name, text):
    assert [
        (each.point.values, each.resources.seconds) for each in points(user, text, name=name)
    ] == [({"lr": 0.001}, 43200), ({"lr": 2}, 43200)]
    with pytest.raises(BundleError, match=rf"{name}:[24]: sweeep"):
        points(user, text.replace("sweep", "sweeep"), name=name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "config: plain.yaml\nsweeep: {}",
            "s.yaml:3: sweeep is not a known key\n  hint: did you mean 'sweep'",
        ),
        (
            "config: plain.yaml\nsweep:\n  model.dept: [1]",
            "s.yaml:4: the config has no key model.dept\n  hint: did you mean 'model.depth'",
        ),
        ("config: plain.yaml\noverrides: {lr.x: 1}", "s.yaml:3: the config has no key lr.x"),
        (
            "config: plian.yaml",
            "s.yaml:2: there is no file plian.yaml\n  hint: did you mean 'plain.yaml'",
        ),
        (
            "config: conf/config.yaml\ngroups: {modle: large}",
            "s.yaml:3: there is no config group modle\n  hint: did you mean 'model'",
        ),
        (
            "config: conf/config.yaml\nsweep: {model: [small, lrage]}",
            "s.yaml:3: the group model has no lrage\n  hint: did you mean 'large'",
        ),
        ("config: conf/config.yaml\noverrides: {twice: '${rl}'}", "twice cannot be resolved"),
        ("sweep:\n  lr: []", "s.yaml:3: the axis lr is empty"),
        ("sweep:\n  lr: 1, 2", "s.yaml:3: the axis lr is not a list"),
        ("sweep:\n  lr: [1e-3, 0.001]", "s.yaml:3: the axis lr has 0.001 twice"),
        ("runs:\n- name: a\n- name: A", "s.yaml:4: two runs are named A; the other is at s.yaml:3"),
        ("runs:\n- overrides: {}", "s.yaml:3: a run has no name"),
        (
            "sweep:\n  country: [se, no]",
            's.yaml:3: YAML may read no as text or as false\n  hint: write false, or "no"',
        ),
        ("env: {A: 1}\nenv: {B: 2}", "s.yaml:3: env is given twice"),
        ("env: &e {A: 1}\noverrides: {<<: *e, b: 1, b: 2}", "s.yaml:3: b is given twice"),
        ("overrides: &o {a: *o}", "s.yaml has an anchor that contains itself"),
        ("resources:\n  time: 1:30", "s.yaml:3: --time '1:30' is ambiguous"),
        ("resources:\n  gpu: 1", "s.yaml:3: gpu is not a known key\n  hint: did you mean 'gpus'"),
        ("overrides:\n  lr: ???", "lr must be given a value"),
        ("overrides:\n  a: !!python/name:os.system", "s.yaml:3: the tag"),
        ("sweep:\n\tlr: [1]", "s.yaml:3 is not valid YAML"),
        (
            "tune:\n  metric: a\n  space:\n    lr: {loguniform: [0, 1]}",
            "s.yaml:5: loguniform for lr cannot take [0, 1]",
        ),
        ("tune:\n  space: {lr: {uniform: [0, 1]}}", "s.yaml:2: tune has no metric"),
        ("sweep: {a.b: [1], a: {b: [2]}}", "s.yaml:2: a.b is given twice"),
        ("config: {env: {id: a}}\nsweep: {env.id: [b]}", "s.yaml:3: the config and the sweep both"),
        (
            "sweep: {lr: [1]}\ntune: {metric: a, space: {lr: {uniform: [0, 1]}}}",
            "s.yaml:3: the search would replace lr, from s.yaml:2",
        ),
        (
            "config: conf/config.yaml\ntune: {metric: a, space: {model: {choice: [large]}}}",
            "s.yaml:3: model is a config group",
        ),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(user, text, expected):
    with pytest.raises(BundleError) as caught:
        points(user, f"target: t:f\n{text}")
    assert expected in str(caught.value)


def test_the_command_line_ends_an_axis_however_it_is_spelled(user):
    text = """
        target: t:f
        config: conf/config.yaml
        sweep: {env.V: [1, 2], groups.model: [small, large], +a.b: [1, 2]}
        runs: [{name: r, tune: {metric: m, samples: 9, space: {lr: {uniform: [0, 1]}}}}]
    """
    [only] = points(user, text, "env.V=3", "model=large", "+a={c: 1}", "tune.samples=2")
    assert (only.resources.env, only.point.search.samples) == ({"V": "3"}, 2)
    assert (only.point.values["model"], only.point.values["a"]) == ({"width": 9}, {"c": 1})


def test_words_on_the_command_line_that_could_mean_two_things(user):
    text = "target: t:f\nconfig: {root: here, lr: 1}"
    with pytest.raises(BundleError, match=r"overrides.root for the config's, or file.root"):
        points(user, text, "root=x")
    with pytest.raises(BundleError, match=r"'sweep.lr=\[0.1,0.2\]'"):
        points(user, text, "lr=0.1,0.2")
    [only] = points(user, text, "overrides.root=x", "file.root=y", "lr=12e3456")
    assert only.point.values == {"root": "x", "lr": "12e3456"}


def test_points_share_no_value_and_keep_spellings(user):
    text = "target: t:f\nsweep: {a: [{b: 0}], a.b: [1, 2], env.V: [1.10], state: [x]}"
    found = points(user, text)
    assert [each.point.values["a"] for each in found] == [{"b": 1}, {"b": 2}]
    assert (found[0].resources.env, found[0].parameters["config.state"]) == ({"V": "1.10"}, "x")


def test_a_group_on_hydras_search_path(user):
    user.write(
        {
            "app/c.yaml": f"defaults: [{{model: small}}, _self_]\nhydra: {{searchpath: ['file://{user.folder}/conf']}}"
        }
    )
    found = points(user, "target: t:f\nconfig: app/c.yaml\nsweep: {model: [small, large]}")
    assert [each.point.values["model"] for each in found] == [{"width": 1}, {"width": 9}]


def test_what_hydra_would_misread_is_refused(user):
    user.write({**BASE, "conf/model/small.yaml": "width: 1\nuntil: 12:00:00"})
    with pytest.raises(BundleError, match=r"small.yaml:2: Hydra would read 12:00:00 in base 60"):
        points(user, "target: t:f\nconfig: conf/config.yaml")


def test_a_key_twice_in_json_is_refused(user):
    with pytest.raises(BundleError, match=r"s\.json .* lr is given twice"):
        points(user, '{"target": "t:f", "sweep": {"lr": [1], "lr": [2]}}', name="s.json")


def test_defaults_in_a_yml_file_are_refused(user):
    user.write({"conf/other.yml": "lr: 1\ndefaults: [{model: small}]"})
    with pytest.raises(BundleError, match=r"other\.yml:2: Hydra reads no \.yml file"):
        points(user, "target: t:f\nconfig: conf/other.yml")


@pytest.mark.parametrize(
    ("tune", "samples"),
    [
        ("space: {a: {grid_search: [1, 2]}}", 1),
        ("space: {a: {grid_search: [1, 2]}}, samples: 3", 3),
        ("space: {a: {grid_search: [1, 2]}, b: {uniform: [0, 1]}}", 10),
    ],
)
def test_a_pure_grid_is_searched_once(user, tune, samples):
    [only] = points(user, f"target: t:f\ntune: {{metric: m, {tune}}}")
    assert only.point.search.samples == samples


@pytest.mark.parametrize(("mode", "expected"), [("", "abc-"), ("-", "cba-")])
def test_rows_sort_by_text_with_the_missing_last(mode, expected):
    rows = [{"state": "failed"}, *({"state": "succeeded", "model": name} for name in "bca")]
    ordered = Table("", rows, ["model"]).in_order(f"{mode}model").rows
    assert "".join(row.get("model", "-") for row in ordered) == expected


VALUES = st.one_of(
    st.text(max_size=200),
    st.text("1./ e-_", max_size=3),
    st.integers(-2, 2),
    st.booleans(),
    st.sampled_from(["true", "1", 1.0, None, "null", [1]]),
)


@given(VALUES, VALUES)
def test_names_are_safe_and_differ_where_values_do(one, other):
    names = [_name("run", [Setting("key", value, ())]) for value in (one, other)]
    assert (names[0] == names[1]) == (repr(one) == repr(other))
    assert all(
        name.isprintable() and not set(name) & set("/:$ '\"") and len(name.encode()) < 200
        for name in names
    )
