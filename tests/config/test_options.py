from typing import get_type_hints

import bundler
from bundler.api.options import CallOptions, ResourceOptions, ShipOptions
from bundler.config.options import options_of
from bundler.config.project import Content
from bundler.config.resources import Resources


def names_of(group):
    return {option.name for option in options_of(group)}


def test_editors_see_every_option_as_a_keyword():
    assert names_of(Resources) == ResourceOptions.__optional_keys__
    assert set(vars(Resources())) - names_of(Resources) == {"gpu_type", "as_written"}
    assert names_of(Content) == CallOptions.__optional_keys__ - ShipOptions.__optional_keys__
    assert names_of(Content) <= set(get_type_hints(bundler.build))
