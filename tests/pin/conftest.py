import pytest

from tests.support import WHEELS
from tests.support.indexes import serving_index
from tests.support.packages import make_wheel


@pytest.fixture
def indexes(user, tmp_path, monkeypatch):
    """The public one has an impostor of the lab's package."""
    for name in ("public", "private"):
        files = {"lab.py": f"WHOSE = {name!r}"}
        make_wheel(tmp_path / name / "lab", "lab", files=files, requires=["helper"])
    make_wheel(tmp_path / "public/helper", "helper")
    for name in ("dill", "flit-core"):
        (tmp_path / "public" / name).mkdir()
        for wheel in WHEELS.glob(f"{name.replace('-', '_')}-*"):
            (tmp_path / "public" / name / wheel.name).symlink_to(wheel)
    with (
        serving_index(tmp_path / "public") as public,
        serving_index(tmp_path / "private") as private,
    ):
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.delenv("PIP_FIND_LINKS")
        monkeypatch.setenv("PIP_INDEX_URL", public.url)
        monkeypatch.setenv("no_proxy", "*")
        yield public, private
