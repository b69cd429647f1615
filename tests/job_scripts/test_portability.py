"""A script that was written for a cluster runs on the job's own files and Python."""

import os
import shutil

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


def as_sent(user, body):
    user.write({"job.sh": f"{body}\n", "train.py": TRAIN, "src/fit.py": "", "bin/go": "#!/bin/sh"})
    (user.folder / "bin/go").chmod(0o755)
    return user.json("run", "job.sh", "--dry-run")["job_script"].strip()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("cd /home/me/p; python train.py /home/me/d", "cd @; python train.py /home/me/d"),
        ('cd "$HOME"/a/p/src\npython fit.py ~/a/p/x', 'cd "@"/src\npython fit.py @/x'),
        ("B=/work/$USER\npython ${B}/p/train.py $B/d", "B=/work/$USER\npython @/train.py $B/d"),
        ("cd $WORK/code && python -m src.fit", "cd @ && python -m src.fit"),
        ("python ~/train.py ~/data $HOME", "python @/train.py ~/data $HOME"),
        ("cd $WORK/$USER/p; python train.py", "cd @; python train.py"),
        ("cd /home/me/all\npython fit.py", "cd @/src\npython fit.py"),
        (
            "cp -r ~/w/p $TMPDIR\ncd $TMPDIR/p\npython train.py",
            "cp -r @/. $TMPDIR/p\ncd $TMPDIR/p\npython train.py",
        ),
        ("~/envs/a/bin/python3.9 train.py", "/BUNDLE_VENV/bin/python train.py"),
        ("cd /w/me; cd p; python train.py", "cd /w/me; cd @; python train.py"),
        ("cd ~/p; tar xf d.tar; bash bin/go", "cd @; tar xf d.tar; bash bin/go"),
        ("$HOME/p/bin/go", "@/bin/go"),
        ("PATH=~/project/bin:$PATH", "PATH=@/bin:$PATH"),
        # These are not the project's copy.
        ("cd /w; git clone https://host/yolo.git; cd yolo; python train.py", None),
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
    (old / "model.py").unlink()
    body = "source env.sh\ncd $PROJECT\npython train.py\ncat data/big.txt > logs/seen"
    done = run(user, body, "--pull", **{"env.sh": f"PROJECT={old}"})
    assert done.stdout == "new\n"
    assert f"{old} means the job's own copy of the project" in done.stderr
    assert (user.folder / "logs/seen").read_text() == "only there"
    assert not os.listdir(old / "logs")
    assert run(user, f"#SBATCH --chdir={old}\npython train.py").stdout == "new\n"
    assert run(user, f"cd {old}; python train.py", "--exclude", str(old)).stdout == "old\n"


def test_old_code_that_the_build_cannot_redirect_does_not_run(user, old):
    (old / "go.sh").write_text("echo old")
    body = f"cd $(echo {old})\nbash go.sh || true"
    done = run(user, body, "--exclude", "/other", expect=3, **{"go.sh": "echo new"})
    assert "go.sh, which differs" in done.stderr
    assert "old" not in done.stdout
    assert run(user, body, "--exclude", str(old)).stdout == "old\n"
    done = run(user, f"cd $(echo {old})\npython train.py || true", expect=3)
    assert "whose train.py differs" in done.stderr
    assert "old" not in done.stdout
    files = {"train.py": f"import sys\nsys.path.insert(0, '{old}')\nimport model"}
    assert run(user, "python train.py", **files, **{"model.py": "print('new')"}).stdout == "new\n"


def test_another_projects_script_of_one_name_is_not_replaced(user, old):
    done = run(user, "python train.py\npython ~/yolo/train.py", expect=2)
    assert "train.sbatch:3 runs the code in ~/yolo" in done.stderr
    assert f"--exclude '{old}'" in run(user, f"python {old}/train.py", expect=2).stderr
    assert "little else in common" in run(user, f"cd {old}; python train.py", expect=2).stderr


def test_data_in_and_beside_the_clusters_copy_acts_as_real_folders(user, old, tmp_path):
    (old / "model.py").unlink()
    (old.parent / "shared").mkdir()
    (old.parent / "shared/a.txt").write_text("beside\n")
    body = f"""cd {old}; python train.py; cat ../shared/a.txt
        mkdir {tmp_path}/node; cp -a data {tmp_path}/node; ls {tmp_path}/node/data; rm -r {tmp_path}/node/data/*
        find data -type f; tar c data | tar t"""
    assert run(user, body).stdout == "new\nbeside\nbig.txt\ndata/big.txt\ndata/\ndata/big.txt\n"
    assert (old / "data/big.txt").exists()


def test_inputs_that_the_job_would_not_see_are_refused(user, old):
    (old / "model.py").unlink()
    (old / "logs/step").write_text("41")
    resume = f"cd {old}; python train.py\nif [ -f logs/step ]; then cat logs/step; fi\necho 1 > logs/step"
    assert f"--mount logs={old}/logs" in run(user, resume, expect=2).stderr
    assert run(user, resume, "--exclude", f"{old}/logs").stdout == "new\n"
    assert run(user, resume, "--mount", f"logs={old}/logs").stdout == "new\n41"
    done = run(user, f"cd {old}; python train.py data/*.txt", expect=2, **{"data/few.txt": "x"})
    assert "only the cluster's copy has" in done.stderr


def test_export_limits_the_variables_that_travel(user):
    user.write({"job.sh": "#SBATCH --export=A,B=2\necho $A $B ${C:-unset}"})
    assert user.bundle("run", "job.sh", env={"A": "1", "C": "3"}).stdout == "1 2 unset\n"


def test_a_sweep_and_the_python_api_run_a_job_script(user):
    script = (
        "#!/bin/bash\n#SBATCH -n 2\ncd $SLURM_SUBMIT_DIR\nsrun echo step $1 $SLURM_NTASKS > out"
    )
    user.write({"job.slurm": script, "s.yaml": "command: sbatch job.slurm {n}\nsweep:\n  n: [7]"})
    user.bundle("sweep", "s.yaml", "--cluster", "local")
    user.bundle("pull", "s.yaml", "--to", "swept")
    assert [file.read_text() for file in user.folder.glob("swept/*/out")] == ["step 7 2\n" * 2]
    user.script("import bundler\nbundler.ship('job.slurm', 'local', pull=True).result()")
    assert (user.folder / "out").read_text() == "step 2\n" * 2
    assert "is a script, and no bundle" in user.refused("inspect", "job.slurm")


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
        base=$(conda info --base) && source $base/etc/profile.d/conda.sh
        conda activate absent; : "$CONDA_PREFIX" "$SLURM_JOB_ID"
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
    assert "absent/bin" not in done.stderr
    assert "`ml Python/3.7 gcc` is skipped" in done.stderr
    assert user.json("pull")["fetched"] == []


def test_python_is_the_jobs_in_inner_scripts_and_past_a_scripts_own_trap(user, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    (other / "python").write_text("#!/bin/sh\necho theirs")
    (other / "python").chmod(0o755)
    (other / "sh").symlink_to(shutil.which("bash"))  # As on Red Hat.
    inner = f'#!/bin/sh\nmodule load gcc\nexport PATH={other}:$PATH\npython train.py "$@"\nfalse\necho on'
    body = f"""sh -e inner.sh 1; {other}/sh -e inner.sh 2
        PATH={other}:$PATH python train.py 3; env A=1 PATH="{other}:$PATH" python train.py 4
        BASH_ENV=/dev/null; bash -c 'PATH={other}:$PATH; python train.py 5'
        trap 'seen=6' DEBUG; PATH={other}:$PATH; python train.py $seen
        trap - DEBUG; PATH={other}:$PATH; python train.py 7"""
    done = run(user, body, **{"inner.sh": inner})
    assert done.stdout == "".join(f"new {n}\n" for n in range(1, 8))
    assert "not found" not in done.stderr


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


def test_a_script_with_accents_runs_in_any_locale(user):
    user.write({"job.sh": "#SBATCH -t 5\nmodule load x # é\necho é"})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert user.bundle("run", "job.sh", env=ascii_only).stdout == "é\n"


def test_paths_of_several_variables_are_read_whole(user):
    body = (
        "set -e; A=/no; B=such\nLOGS=$A/$B/logs\nsource $A/$B/bin/activate\npython train.py $LOGS"
    )
    assert run(user, body).stdout == "new /no/such/logs\n"


def test_control_characters_mean_what_they_do_to_bash(user):
    body = "module load gcc\0\nprintf 'a\rb' | tr '\\r' -"
    assert "has a NUL near its start" in run(user, body, expect=2).stderr
    assert run(user, f"{'#' * 80}\n{body}").stdout == "a-b"


def test_text_that_is_no_script_is_not_called_a_damaged_bundle(user):
    user.write({"empty.slurm": b"", "bare.slurm": "hostname"})
    assert "nor a script: it is empty" in user.refused("run", "empty.slurm")
    assert "#!/bin/bash" in user.refused("run", "bare.slurm")


def test_a_syntax_error_is_refused_unless_bash_never_reads_it(user):
    done = run(user, "python train.py\nfi", expect=2)
    assert "jobs/train.sbatch:3 is not valid bash" in done.stderr
    assert run(user, "python train.py\nexit\nit's a note").stdout == "new\n"


def test_the_options_of_its_first_line_count(user):
    user.write({"job.sh": "\ufeff#!/bin/bash -e\nfalse\necho on"})
    assert "on" not in user.bundle("run", "job.sh", expect=1).stdout


def test_a_test_runners_imports_are_sure(user):
    user.write({"go.py": "import absent"})
    assert "imports 'absent'" in user.refused("run", "--", "python", "-m", "unittest", "go")


def test_an_import_that_is_missing_here_is_refused_after_module_load(user):
    user.write({"go.py": "import absent"})
    assert "imports 'absent'" in run(user, "module load python\npython go.py", expect=2).stderr
