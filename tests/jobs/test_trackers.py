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
