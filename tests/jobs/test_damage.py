"""One damaged record spoils no other job, and a large result needs little more than its size."""

from pathlib import Path


def test_an_empty_record_here_spoils_no_other_job_and_is_found_again(user, tmp_path):
    first, second = (user.copy("jobs").json("run", "work:echo")["job"] for _ in range(2))
    (tmp_path / f"home/state/jobs/{first}.json").write_text("")
    (tmp_path / "home/state/sweeps/sweep-1.json").parent.mkdir(exist_ok=True)
    (tmp_path / "home/state/sweeps/sweep-1.json").write_text("{")
    listed = user.bundle("jobs")
    assert (second in listed.stdout, f"warning: job {first} is left out" in listed.stderr) == (
        True,
        True,
    )
    assert user.json("status")["job"] == second
    user.bundle("gc")
    assert user.json("status", first, "--cluster", "local")["state"] == "succeeded"


def test_damaged_files_on_the_host_spoil_no_other_job(user):
    jobs = [user.copy("jobs").json("run", "work:echo", "--detach") for _ in range(2)]
    assert user.json("result", jobs[1]["job"])["state"] == "succeeded"
    for name in ("calls/0/outcome.json", "run.json"):
        Path(jobs[0]["folder"], name).write_text('{"sta')
    states = {job["job"]: job["state"] for job in user.json("jobs")["jobs"]}
    assert states[jobs[1]["job"]] == "succeeded"
    user.bundle("gc")


def test_a_large_result_is_not_also_made_into_text(user):
    job = user.write({"main.py": "def run(): return b'\\x80' * 250_000_000"}).json(
        "run", "main:run"
    )
    assert job["usage"]["peak_mib"] < 250 * 1.3
    assert "250 MB of bytes" in user.bundle("result").stdout
