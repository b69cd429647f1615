"""Which variables a job gets, and which passwords a host does."""

import pytest

from bundler.config.clusters import find_cluster
from bundler.config.project import Project
from bundler.transport.connect import stored_password
from tests.inputs.cases import write

LOADS = """
    import os, dotenv
    early = os.getenv("LR")
    dotenv.load_dotenv()
    print(early, os.getenv("LR"), os.getenv("OUT"), dotenv.dotenv_values()["LR"], os.getenv("MY_TOKEN"))
"""


def test_a_dotenv_file_is_read_as_at_home(user, install):
    python = install("python-dotenv") / "bin/python"
    dotenv = (
        "LR=0.5\nROOT='a \"b'\nOUT=${ROOT}/v2\nMY_TOKEN=${ROOT}x9\nOTHER_PASSWORD=unread-secret\n"
    )
    write(user, {"t.py": LOADS, ".env": dotenv, ".gitignore": ".env"})
    assert "--secret MY_TOKEN" in user.refused("run", "t.py")
    for env in ({}, {"LR": "0.7"}):
        job = user.bundle("run", "t.py", "--secret", "MY_TOKEN", env=env)
        assert job.stdout == user.execute([python, "t.py"], env=env).stdout
    assert user.json("pull")["fetched"] == []
    stored = (file for file in (user.folder.parent / "home").rglob("runs/*/*") if file.is_file())
    assert not [file for file in stored if b"unread-secret" in file.read_bytes()]


def test_one_that_looks_secret_waits_for_the_users_word(user):
    user.write({"t.py": "import os; print(os.getenv('WANDB_KEY') is None)"})
    env = {"WANDB_KEY": "0123456789abcdef" * 2}
    assert "t.py:1 reads WANDB_KEY" in user.refused("run", "t.py", env=env)
    assert user.bundle("run", "t.py", "--secret", "WANDB_KEY", env=env).stdout == "False\n"
    assert user.bundle("run", "t.py", "--exclude", "WANDB_KEY", env=env).stdout == "True\n"


def test_configs_libraries_and_python_get_theirs_and_the_machines_stay(user):
    script = (
        "import numpy, os; open('c.yaml'); os.getenv('CUDA_VISIBLE_DEVICES'), os.getenv('HOME')"
    )
    user.write({"t.py": script, "c.yaml": "a: ${oc.env:SIZE,1}"})
    sent = {"SIZE": "2", "NPY_PROMOTION_STATE": "weak", "PYTHONHASHSEED": "1"}
    env = {**sent, "UNREAD": "1", "CUDA_VISIBLE_DEVICES": "0"}
    assert user.json("run", "t.py", env=env)["resources"]["env"] == sent


def test_a_choice_of_processor_holds_here_and_does_not_travel(user):
    user.write({"t.py": "import numpy, os; print(os.getenv('MKL_DEBUG_CPU_TYPE'))"})
    env = {"MKL_DEBUG_CPU_TYPE": "5", "NPY_DISABLE_CPU_FEATURES": "", "MKL_CBWR": "COMPATIBLE"}
    assert user.json("run", "t.py", env=env)["resources"]["env"] == {"MKL_CBWR": "COMPATIBLE"}
    assert user.bundle("run", "t.py", env=env).stdout == "5\n"


def test_run_hides_what_a_cluster_would_lack(user):
    assert (
        user.bundle("run", "--", "printenv", "UNREAD", env={"UNREAD": "1"}, expect=1).stdout == ""
    )


def test_an_executors_later_function_gets_its_variable(user):
    script = """
        import os, bundler, lib
        with bundler.Executor("local", 1) as pool:
            print(pool.submit(abs, 1).result(), pool.submit(lib.seed).result())
    """
    user.write({"lib.py": "import os\ndef seed(): return os.getenv('SEED')"})
    assert user.script(script, env={"SEED": "3"}).stdout == "1 3\n"


PASSWORDS = {
    "the user's profile": ("site", "", "export", True),
    "a service's name": ("db", "", "export", False),
    "a changed host": ("site", "host = 'other'", "dotenv", False),
    "other settings": ("site", "root = '~/jobs'", "export", True),
    "the project's profile": ("new", "host = 'other'", "dotenv", True),
    "the same, and a password from outside": ("new", "host = 'other'", "export", False),
}


@pytest.mark.parametrize("case", PASSWORDS)
def test_a_stored_password_goes_only_to_its_host(user, monkeypatch, case):
    name, setting, source, is_given = PASSWORDS[case]
    profiles = "[clusters.site]\nhost = 'login'\n[clusters.db]\nhost = 'login'"
    table = f"[tool.bundle.clusters.{name}]\n{setting}" * bool(setting)
    user.write({"../config/bundle/config.toml": profiles, "pyproject.toml": table})
    if source == "export":
        monkeypatch.setenv(f"{name.upper()}_PASSWORD", "hunter2")
    else:
        user.write({".env": f"{name.upper()}_PASSWORD=hunter2"})

    def password():
        project = Project.around(user.folder)
        return stored_password(find_cluster(name, project).address, project.variables)

    assert password() == ("hunter2" if is_given else None)
    monkeypatch.setenv(f"{name.upper()}_HOST", "other" if "host" in setting else "login")
    assert password() == "hunter2"


def test_a_secret_that_is_read_from_dotenvs_dictionary_is_refused(user, install):
    install("python-dotenv")
    script = "import dotenv; print(dotenv.dotenv_values().get('MY_TOKEN'))"
    assert "--secret MY_TOKEN" in user.write({"t.py": script, ".env": "MY_TOKEN=x9"}).refused(
        "run", "t.py"
    )


def test_a_sourced_dotenv_with_shell_code_is_refused(user):
    user.write({"t.sh": ". ./.env; echo $B", ".env": "A=1\nB=$A/$(echo 2)"})
    assert "--include .env" in user.refused("run", "t.sh")
    assert user.bundle("run", "t.sh", "--include", ".env").stdout == "1/2\n"


def test_the_guard_names_secret_for_a_value_that_setenv_would_refuse(user):
    user.write({"t.py": "import os; os.getenv('NNOC'[::-1])"})
    env = {"DB_PASSWORD": "a1b2c3d4e5", "CONN": "user/a1b2c3d4e5"}
    assert "--secret CONN" in user.refused("run", "t.py", expect=3, env=env)
