"""On Slurm, where the nodes see neither the laptop's files nor its variables."""

import pytest

from tests.inputs.cases import SameAsAtHome


class TestOnSlurm(SameAsAtHome):
    verb, cluster = "ship", "curnagl"

    @pytest.fixture
    def shipper(self, lab, laptop):
        return laptop


def test_a_path_that_only_the_laptop_has_is_refused_with_a_flag_that_works(lab, laptop):
    script = "import glob, os; print(len(glob.glob(os.path.expanduser('~/datasets/*.csv'))))"
    home = laptop.folder.parent / "own"
    laptop.write({"t.py": script, "../own/datasets/a.csv": ""})
    env = {"HOME": str(home)}
    assert "send it with --data ~/datasets," in laptop.refused("ship", "t.py", env=env)
    assert laptop.bundle("ship", "t.py", "--data", "~/datasets", env=env).stdout == "1\n"
