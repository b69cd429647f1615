"""Several jobs' TensorBoard and MLflow files come back without overwriting each other."""

import sqlite3
from contextlib import closing

# These are the files that Lightning and MLflow write. The tables are cut down to what matters.
TRACK = """
    import os, pathlib, sqlite3

    def run(name):
        folder = pathlib.Path("logs/version_0")
        folder.mkdir(parents=True)
        (folder / f"events.out.tfevents.{name}").write_text(name)
        (folder / "hparams.yaml").write_text(name)
        artifacts = pathlib.Path("mlruns", name).absolute()
        artifacts.mkdir(parents=True)
        (artifacts / "plot.txt").write_text(name)
        with sqlite3.connect("mlflow" + os.extsep + "db") as database:
            database.execute("CREATE TABLE runs (artifact_uri)")
            database.execute("INSERT INTO runs VALUES (?)", [str(artifacts)])
"""


def test_the_second_job_s_files_go_beside_the_first_s(user):
    user.write({"main.py": TRACK})
    first, second = (user.json("run", "main:run", "--arg", f"name={n}")["job"] for n in "ab")
    for _ in range(2):
        for job in (first, second):
            user.bundle("pull", job)
    for name, folder in (("a", "."), ("b", f"job-{second}")):
        logs = user.folder / "logs/version_0" / folder
        assert [file.read_text() for file in sorted(logs.glob("*.*"))] == [name, name]
        with closing(sqlite3.connect(user.folder / folder / "mlflow.db")) as database:
            [(artifacts,)] = database.execute("SELECT * FROM runs")
        assert artifacts == str(user.folder / "mlruns" / name)
    assert user.json("pull", second)["fetched"] == []


def test_a_database_that_travels_records_the_job_s_artifacts_and_comes_back_whole(user):
    source = """
        import pathlib, sqlite3

        def run():
            with sqlite3.connect("mlflow.db") as database:
                [(folder,)] = database.execute("SELECT * FROM experiments")
                database.execute("INSERT INTO runs VALUES (?)", [f"{folder}/new"])
            pathlib.Path(folder, "new").mkdir(parents=True)
            pathlib.Path(folder, "new/plot.txt").write_text("new")
    """
    user.write({"main.py": source})
    with closing(sqlite3.connect(user.folder / "mlflow.db")) as database, database:
        database.execute("CREATE TABLE runs (artifact_uri)")
        database.execute("CREATE TABLE experiments (artifact_location)")
        database.execute("INSERT INTO experiments VALUES (?)", [str(user.folder / "mlruns/0")])
    job = user.json("run", "main:run", "--include", "mlflow.db")["job"]
    user.bundle("pull", job)
    with closing(sqlite3.connect(user.folder / "mlflow.db")) as database:
        [paths] = database.execute("SELECT * FROM experiments, runs")
    assert paths == (str(user.folder / "mlruns/0"), str(user.folder / "mlruns/0/new"))
    assert (user.folder / "mlruns/0/new/plot.txt").read_text() == "new"
