"""What a search makes of a trial's return value. Ray is not started."""

import pytest

from bundle_runner.errors import BundleError
from bundle_runner.wrappers.tuning import trial_metrics


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.5, {"val.loss": 0.5}), ({"val": {"loss": 1}, "n": 2}, {"val.loss": 1, "n": 2}), (None, {})],
)
def test_the_metric_is_a_bare_value_a_key_or_reported(value, expected):
    assert trial_metrics(value, "val.loss", "t:f") == expected


def test_a_result_without_the_metric_is_refused():
    with pytest.raises(BundleError, match=r"t:f returned no loss\n.*one of: accuracy, n"):
        trial_metrics({"accuracy": 1, "n": 2}, "loss", "t:f")
