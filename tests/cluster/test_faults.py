import pytest

from tests.cluster.faults import FAULTS, HARMS, plan, run_trials


@pytest.mark.own_login
def test_no_fault_loses_a_result_doubles_a_call_hangs_leaves_a_process_or_misreports(lab, laptop):
    one_of_each = list({trial[0]: trial for trial in plan(98, seed=1)}.values())
    at_sbatch = [("sshd", "sbatch", "one call", 0.7), ("client", "sbatch", "one call", 0.2)]
    assert len(one_of_each) == len(FAULTS)
    assert run_trials(lab, laptop, one_of_each + at_sbatch) == dict.fromkeys(HARMS, 0)
