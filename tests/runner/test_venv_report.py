"""The lines that `runner.pyz prepare` prints, including those of stored runners."""

import pytest

from bundle_runner.errors import HostError
from bundle_runner.venvs.indexes import Lacking
from bundle_runner.venvs.report import CannotRun, VenvReport


@pytest.mark.parametrize(
    ("stored", "error"),
    [
        ('{"error": "full", "hint": null, "lacks": null}', HostError("full")),
        ('{"error": "no", "hint": "get uv", "lacks": "pip"}', Lacking("no", "get uv", "pip")),
        ('{"refusal": "no", "hint": "add it", "module": "six"}', CannotRun("no", "add it", "six")),
    ],
)
def test_a_failure_is_raised_as_it_was_on_the_host(stored, error):
    for line in (f"@bundle {stored}", VenvReport.of_error(error).line()):
        with pytest.raises(type(error)) as caught:
            VenvReport.parse(line).raise_if_failed()
        assert (caught.type, vars(caught.value)) == (type(error), vars(error))


def test_success_is_told_from_a_shells_output():
    assert VenvReport.parse("Loading module python/3.12") is None
    assert VenvReport.parse('@bundle {"ready": "reused"}') == VenvReport(ready="reused")
