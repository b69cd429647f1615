"""A script that was written for a cluster runs on the job's own files and Python."""

import os

import pytest

from tests.support.packages import make_venv

TRAIN = "import sys\nprint('new', *sys.argv[1:])\n"


@pytest.fixture
def old(tmp_path):
    """The cluster's copy of the project, from before the last edit."""
    folder = tmp_path / "cluster/me/proj"
    (folder / "data").mkdir(parents=True)
    (folder / "logs").mkdir()
    for name in ("train.py", "model.py"):
        (folder / name).write_text("print('old')\n")
    (folder / "data/big.txt").write_text("only there")
    return folder


def run(user, body, *flags, expect=0, **files):
    user.write({"jobs/train.sbatch": f"#!/bin/bash\n{body}\n", "train.py": TRAIN, **files})
    return user.bundle("run", "jobs/train.sbatch", *flags, expect=expect)


def as_sent(user, body, **files):
    user.write({"job.sh": f"{body}\n", "train.py": TRAIN, "src/fit.py": "", **files})
    return user.json("run", "job.sh", "--dry-run")["job_script"].strip()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("cd /home/me/p; python train.py /home/me/d", "cd @; python train.py /home/me/d"),
        ('cd "$HOME"/a/p/src\npython fit.py ~/a/p/x', 'cd "@"/src\npython fit.py @/x'),
        ("B=/work/$USER\npython ${B}/p/train.py $B/d", "B=/work/$USER\npython @/train.py $B/d"),
        ("cd $WORK/code && python -m src.fit", "cd @ && python -m src.fit"),
        ("python ~/train.py ~/data $HOME", "python @/train.py ~/data $HOME"),
        ("cd /home/me/all\npython fit.py", "cd @/src\npython fit.py"),
        (
            "cp -r ~/w/p $TMPDIR\ncd $TMPDIR/p\npython train.py",
            "cp -r @/. $TMPDIR/p\ncd $TMPDIR/p\npython train.py",
        ),
        ("~/envs/a/bin/python3.9 train.py", "/BUNDLE_VENV/bin/python train.py"),
        # These are not the project's copy.
        ("cp train.py /w/run/x; cd /w/run/x; python train.py", None),
        ("cd /scratch/me/project; python $SLURM_SUBMIT_DIR/train.py", None),
        ("(cd /data/sets; ls); python train.py", None),
        ("python /opt/tool/train.py; /a/bin/python /a/tool.py", None),
        ("apptainer exec x.sif /usr/bin/python3 train.py || true", None),
    ],
)
def test_only_the_paths_of_the_clusters_copy_are_replaced(user, body, expected):
    assert as_sent(user, body) == (expected or body).replace("@", "/BUNDLE_PROJECT")


def test_a_cd_to_the_clusters_copy_runs_todays_code_on_its_data(user, old):
    body = "source env.sh\ncd $PROJECT\npython train.py\ncat data/big.txt > logs/seen"
    done = run(user, body, "--pull", **{"env.sh": f"PROJECT={old}"})
    assert done.stdout == "new\n"
    assert f"{old} means the job's own copy of the project" in done.stderr
    assert (user.folder / "logs/seen").read_text() == "only there"
    assert not os.listdir(old / "logs")
    assert run(user, f"#SBATCH --chdir={old}\npython train.py").stdout == "new\n"
    assert run(user, f"cd {old}; python train.py", "--exclude", str(old)).stdout == "old\n"


def test_old_code_that_the_build_cannot_redirect_does_not_run(user, old):
    done = run(user, f"cd {old.parent}\npython proj/train.py", expect=2)
    assert "train.sbatch:3 runs the code in" in done.stderr
    done = run(user, f"cd $(echo {old})\npython train.py || true", expect=3)
    assert "whose train.py differs" in done.stderr
    assert "old" not in done.stdout
    files = {"train.py": f"import sys\nsys.path.insert(0, '{old}')\nimport model"}
    assert run(user, "python train.py", **files, **{"model.py": "print('new')"}).stdout == "new\n"


def test_python_is_the_jobs_whatever_the_script_activates(user, tmp_path):
    other = tmp_path / "other"
    (other / "bin").mkdir(parents=True)
    (other / "site-packages").mkdir()
    (other / "site-packages/json.py").write_text("raise SystemExit('the wrong one')")
    for name in ("python", "tool"):
        (other / "bin" / name).write_text(f"#!/bin/sh\necho their {name}")
        (other / "bin" / name).chmod(0o755)
    (other / "conda.sh").write_text(
        f"conda() {{ export PATH={other}/bin:$PATH PYTHONHOME=/no PYTHONPATH={other}/site-packages; }}"
    )
    body = f"""set -euo pipefail
        module purge; ml Python/3.7 gcc
        source ~/absent/bin/activate
        python -m venv env && source env/bin/activate
        source {other}/conda.sh
        main() {{ conda activate theirs; python3.7 train.py "$@"; tool; }}
        main "$@"
        false | true || echo "${{PIPESTATUS[*]}}"
        echo last >/dev/null; echo "$_"
        conda run -n theirs python train.py
        /no/such/env/bin/python -c 'import json; print("ours")'"""
    done = run(user, body, "--", "a b")
    assert done.stdout == "new a b\ntheir tool\n1 0\nlast\nnew\nours\n"
    assert "absent" not in done.stderr
    assert "`ml Python/3.7 gcc` is skipped" in done.stderr
    assert user.json("pull")["fetched"] == []


def test_the_environment_that_it_activates_is_used_here_or_offered(user, tmp_path):
    error = run(
        user, "conda activate lab\npython t.py", expect=2, **{"t.py": "import absent"}
    ).stderr
    assert "--venv lab" in error
    venv = make_venv(tmp_path / "lab", "six")
    user.write({"job.sh": f"source {venv}/bin/activate\npython t.py", "t.py": "import six"})
    assert user.json("build", "job.sh")["requirements"][0]["name"] == "six"


def test_a_shell_whose_python_cannot_be_kept_is_refused(user):
    user.write({"job": "#!/bin/tcsh\n#SBATCH -t 5\nmodule load python\npython train.py"})
    assert "job:3 changes the environment" in user.refused("run", "job")


def test_an_install_reaches_no_other_job(user):
    probe = "import importlib.util as u\nprint(bool(u.find_spec('s' + 'ix'.lower())))"
    user.write({"wanted.txt": "six"})
    done = run(
        user, "pip install -q --user -r wanted.txt\npython p.py", "--no-guard", **{"p.py": probe}
    )
    assert done.stdout == "True\n"
    assert user.bundle("run", "p.py", "--no-guard").stdout == "False\n"


def test_an_install_that_the_build_missed_is_stopped(user):
    code = (
        "import subprocess, sys\nsubprocess.run([sys.executable, *' -m pip install six'.split()])"
    )
    user.write({"t.py": code})
    assert "a venv that other jobs share" in user.bundle("run", "t.py", expect=3).stderr


@pytest.mark.parametrize(
    ("body", "code", "is_refused"),
    [
        ("cp /no/such/in.txt .", "", True),
        ("python t.py < /no/$USER/in.txt", "", True),
        ("python t.py", "def main():\n    open('/no/such/in.txt').read()\nmain()", True),
        ("python t.py --table /no/such/in.txt", "ARGUMENTS\nopen(args.table).read()", True),
        ("python t.py --table /no/such/in.txt", "ARGUMENTS\nos.path.exists(args.table)", False),
        (
            "python t.py",
            "import os\nif os.getpid() < 0:\n    open('/no/such/in.txt').read()",
            False,
        ),
        ("if [ -e /no/such ]; then cat /no/such/in.txt; fi", "", False),
    ],
)
def test_an_input_that_is_sure_to_be_read_is_looked_for_first(user, body, code, is_refused):
    parser = "p = argparse.ArgumentParser()\np.add_argument('--table')\nargs = p.parse_args()"
    files = {"t.py": code.replace("ARGUMENTS", f"import argparse, os\n{parser}")}
    user.write({"job.sh": body, **files})
    done = user.bundle("run", "job.sh", expect=2 * is_refused, env={"USER": "me"})
    assert ("reads /no/" in done.stderr) == is_refused


@pytest.mark.parametrize(
    "body",
    [
        "for seed in 1 2; do sbatch inner.sh $seed; done",
        "python train.py\nif [ ! -f done ]; then id=$(sbatch --parsable $0); fi",
        "ls *.sh | xargs -n 1 qsub",
    ],
)
def test_a_script_that_submits_is_refused_with_the_alternative(user, body):
    error = run(user, body, expect=2).stderr
    assert "queues jobs of its own" in error
    assert "--array makes a loop" in error


def test_a_script_that_submits_itself_only_outside_a_job_runs(user):
    body = 'if [ -z "$SLURM_JOB_ID" ]; then sbatch "$0"; exit; fi\npython train.py'
    assert run(user, body).stdout == "new\n"


def test_steps_and_variables_without_slurm(user):
    body = """#SBATCH -N 2 --ntasks-per-node=2 -J fit -p gpu --mem=900T -o logs/%x.out -e logs/%x.err
        cd "$SLURM_SUBMIT_DIR"
        echo $SLURM_JOB_NAME $SLURM_NTASKS $(scontrol show hostnames $SLURM_JOB_NODELIST)
        srun --mpi none sh -c 'echo $SLURM_PROCID' | sort | xargs
        srun -n1 --exclusive python train.py >&2"""
    done = run(user, body, "--pull")
    assert done.stdout == (user.folder / "logs/fit.out").read_text() == "fit 4 localhost\n0 1 2 3\n"
    assert (user.folder / "logs/fit.err").read_text() == "new\n"
    assert "local leaves these of the header: --nodes=2 --partition=gpu --mem=900T" in done.stderr


def test_sbatchs_default_output_is_there_for_a_script_that_uses_it(user):
    run(user, "echo kept\nmv slurm-$SLURM_JOB_ID.out last.out", "--pull")
    assert (user.folder / "last.out").read_text() == "kept\n"


def test_the_options_of_its_first_line_count(user):
    user.write({"job.sh": "\ufeff#!/bin/bash -e\nfalse\necho on"})
    assert "on" not in user.bundle("run", "job.sh", expect=1).stdout


def test_a_test_runners_imports_are_sure(user):
    user.write({"go.py": "import absent"})
    assert "imports 'absent'" in user.refused("run", "--", "python", "-m", "unittest", "go")
