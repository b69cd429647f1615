from tests.support.packages import make_venv


def test_the_example_sweeps_a_grid_and_searches_with_tune(lab, laptop, tmp_path, monkeypatch):
    venv = make_venv(
        tmp_path / "venv",
        "ray[tune]",
        "scikit-learn",
        "hydra-core",
        python=lab.python,
        links=[lab.wheels],
    )
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    rows = laptop.copy("examples/sweep").json("sweep", "sweep.yaml")["points"]
    assert len(rows) == 7
    assert rows[0]["accuracy"] > 0.95 > 0.7 > rows[-1]["accuracy"]
    assert rows[-1]["point"] == "grid_sweep_model_narrow_lr_0.0001"
    [search] = [row for row in rows if row["run"] == "search"]
    assert (search["trials"], search["failed"], 1e-4 < search["best.lr"] < 0.1) == (4, 0, True)
    assert (
        "0 of 7 to submit"
        in laptop.bundle("sweep", "sweep.yaml", env={"BUNDLE_HOME": str(tmp_path / "other")}).stderr
    )


def test_a_command_is_tuned_by_its_metrics(lab, laptop, tmp_path, monkeypatch):
    venv = make_venv(tmp_path / "venv", "ray[tune]", python=lab.python, links=[lab.wheels])
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    train = """
        import sys, time
        x = float(sys.argv[1])
        if x == 9:
            sys.exit("it diverges")
        with open("log.csv", "a") as log:
            log.write("epoch,loss\\n")
            for epoch in range(3):
                print(f"{epoch},{(x - int(open('goal.txt').read())) ** 2 + 2 - epoch}", file=log, flush=True)
        if x == 5:
            time.sleep(600)
    """
    search = """
        command: python fit.py {x}
        metrics: log.csv
        metric: loss
        resources: {cpus: 2, mem: 4G}
        overrides: {x: 0}
        tune: {scheduler: asha, concurrent: 1, space: {x: {grid_search: [3, 2, 9, 5]}}}
    """
    laptop.write({"fit.py": train, "goal.txt": "2", "search.yaml": search})
    [row] = laptop.json("sweep", "search.yaml")["points"]
    # The last trial would outlast the test, unless the scheduler stopped it.
    assert (row["best.x"], row["loss"], row["trials"], row["failed"]) == (2, 0, 4, 1)
