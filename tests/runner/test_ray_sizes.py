import shutil
import sys
from types import SimpleNamespace as Fields

import pytest

from bundle_runner.supervision.ray_cluster import _resource_flags


@pytest.mark.parametrize(("system", "gibibytes"), [("linux", 6), ("darwin", 2)])
def test_the_object_store_is_no_larger_than_ray_allows(monkeypatch, system, gibibytes):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Fields(free=1 << 40))
    spec = Fields(ray_shape=Fields(store_mib=None))
    node = Fields(allocation=Fields(cpus=1, gpus=None, mem_mib=20 << 10), run=Fields(spec=spec))
    assert f"--object-store-memory={gibibytes << 30}" in _resource_flags(node)
