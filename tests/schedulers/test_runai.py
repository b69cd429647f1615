import re

import pytest

from bundle_runner.errors import BundleError
from bundler.backends.runai.scheduler import Runai, RunaiSettings
from bundler.backends.scheduler import Task
from bundler.config.resources import Resources
from tests.support import CHECKOUT


def words(settings=None, folder="/bundle/runs/j", **resources):
    runner = ("python3", "/bundle/runner.pyz")
    task = Task("j", "main:run", folder, runner, Resources(**resources), (), (), False)
    return Runai(RunaiSettings(project="p", **settings or {})).plan(task).submit.argv


def test_the_default_command_has_only_what_is_asked_for():
    assert " ".join(words({"volumes": {"d": "/d"}}, gpus=2, partition="a,b")) == (
        "runai training submit bundle-j-0-0-p0 --project p --image python:3.12-slim"
        " --backoff-limit 0 --large-shm --gpu-devices-request 2 --node-pools a --node-pools b"
        " --existing-pvc claimname=bundle,path=/bundle --existing-pvc claimname=d,path=/d"
        " --auto-deletion-time-after-completion 168h --command -- bash /bundle/runs/j/job.sh 0"
    )


def test_the_documented_template_for_version_1():
    page = (CHECKOUT / "docs/reference/backends/runai.md").read_text()
    [template] = re.findall(r'submit = """(.*?)"""', page, re.DOTALL)
    assert " ".join(words({"submit": template}, mem="1G", options={"gpu-fraction": ".5"})) == (
        "runai submit bundle-j-0-0-p0 -p p -i python:3.12-slim --gpu 0.5 --memory 1024Mi"
        " --pvc bundle:/bundle --large-shm --command -- bash /bundle/runs/j/job.sh 0"
    )


def test_text_stays_one_word():
    text = "a b'; $(id) {name}"
    settings = {"submit": "tool {name} --type={node_type} {options} {command_line}"}
    assert words(settings, constraint=text, options={"label": text})[2:] == (
        f"--type={text}",
        f"--label={text}",
        "bash /bundle/runs/j/job.sh 0",
    )


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"settings": {"submit": "tool {name} {comand}"}}, "did you mean 'command'"),
        ({"settings": {"submit": "tool {command}"}}, "lacks {name}"),
        ({"settings": {"submit": "tool {name}"}}, "lacks {command}"),
        ({"settings": {"delete": "tool '{name}"}}, "backend.delete cannot be read"),
        ({"settings": {"submit": "tool {name} {command}"}, "gpus": 1}, "which --gpus needs"),
        ({"settings": {"submit": "tool {name} {command}"}, "image": "i"}, "which --image needs"),
        ({"options": {"gpu-fraction": "1.5"}}, "not a part of a GPU"),
        ({"options": {"gpu-fraction": "0.5"}, "gpus": 2}, "--gpus is 2"),
        ({"options": {"project": "other"}}, "--option project cannot be passed"),
        ({"folder": "/bundle/a b/j"}, "cannot be trusted"),
        ({"folder": "/scratch/j"}, "is on no volume"),
    ],
)
def test_bad_input_is_refused(arguments, said):
    with pytest.raises(BundleError, match=re.escape(said)):
        words(**arguments)
