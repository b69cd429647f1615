from tests.inputs.compare import compare_many


def test_no_job_differs_silently_and_most_need_no_flag(user):
    verdicts = compare_many(range(80))
    others = verdicts.keys() - {"same", "stopped", "refused", "fails at home"}
    assert {verdict: verdicts[verdict] for verdict in others} == {}
    assert len(verdicts["same"]) >= 72
    assert verdicts["stopped"], "no project had anything left out, so the guard went untested"
