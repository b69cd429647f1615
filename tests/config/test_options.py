from typing import get_type_hints

import pytest

import bundler
from bundle_runner.formats.rundir import Calls
from bundler.api.options import CallOptions, ResourceOptions, ShipOptions
from bundler.config.options import options_of
from bundler.config.project import Content
from bundler.config.resources import Resources
from bundler.jobs import work


def names_of(group):
    return {option.name for option in options_of(group)}


def test_editors_see_every_option_as_a_keyword():
    assert names_of(Resources) == ResourceOptions.__optional_keys__
    assert set(vars(Resources())) - names_of(Resources) == {"gpu_type"}
    assert names_of(Content) == CallOptions.__optional_keys__ - ShipOptions.__optional_keys__
    assert names_of(Content) <= set(get_type_hints(bundler.build))


@pytest.mark.parametrize(
    "kind",
    [
        work.OneCall(),
        work.OneCall(has_overrides=True),
        work.RunCommand(("python", "train.py")),
        work.Shell(),
        work.ImportOnly(),
        work.ManyCalls(Calls(6, 2), throttle=3, homes=("a", "b")),
        work.ServeCalls(Calls(None, 1)),
    ],
)
def test_each_kind_of_work_comes_back_from_a_record(kind):
    assert work.StoredWork.of(kind, "copy.log").typed() == kind
