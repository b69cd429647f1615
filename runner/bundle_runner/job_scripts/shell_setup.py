"""What each bash of a job script reads first: it keeps `python` the job's, and loads modules."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from bundle_runner.context import SITE_PATH_VARIABLE
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import PROGRAMS, SOURCES
from bundle_runner.job_scripts.variables import facts_of, scheduler_variables
from bundle_runner.run import Run, read_if_there
from bundle_runner.system.hardware import cuda_libraries

LOAD_MODULES = "_bundle_module"  # A bundled script has this word before `module` and `ml`.
SKIP = "_bundle_skip"  # And it has this one before a command that would make a venv.
# It has these before a script that `sh` may run, one command's `PATH`, and a DEBUG trap's action.
READ_SETUP = '. "${_bundle_setup:-/dev/null}"; '
PATH_START = '"${_bundle_programs-}":'
TRAP_START = '"${_bundle_trap-}"'

# An array shows that this shell has read the file, as no shell exports one.
_ONCE_IN_BASH = """
[ -z "${_bundle_unguarded-}${ZSH_VERSION-}" ] || return 0
[ -n "${BASH_VERSION-}" ] || exec bash "-$-" "$0" "$@"
"""
# These need bash 3.2 and no more, and must be safe under `set -eu`.
_MODULES = f"""
{LOAD_MODULES}() {{
  local tool=$1 name pair status=0; shift
  if ! command -v "$tool" >/dev/null; then
    echo "note: \\`$tool $*\\` is skipped: there are no modules" >>"${{_bundle_log-/dev/null}}"
    return 0
  fi
  while [[ ${{1-}} == --* && $# -gt 1 && " $* " == *" load "* ]]; do shift; done
  case $tool:${{1-}} in
    *:load | *:add) shift ;;
    module:* | ml: | ml:-* | ml:purge | ml:list | ml:reset | ml:restore | ml:use | ml:unuse \\
      | ml:unload | ml:del | ml:rm | ml:swap | ml:switch | ml:av* | ml:show | ml:spider | ml:save)
      "$tool" "$@"; return ;;
  esac
  for name in "$@"; do
    for pair in ${{_bundle_replaced[@]+"${{_bundle_replaced[@]}}"}}; do
      case $name/ in "${{pair%%=*}}"/*) name=${{pair#*=}}; break ;; esac
    done
    case /$name in
      / | /-*) ;;
      */[Pp]ython* | */*[Cc]onda* | */*forge* | */*[Mm]amba* | */[Ss]ci[Pp]y-* | */uv | */uv/*)
        "$tool" load "$name" >/dev/null 2>&1 || : ;;  # The job's venv stands for it.
      *) "$tool" load "$name" || {{ status=$?; _bundle_unloadable+=("$name"); }} ;;
    esac
  done
  return $status
}}
"""
# The guard does this for Python: a script that the project has too must not be an old copy.
_STOP_OLD_CODE = """
_bundle_stop_old_code() {
  local name
  for name in "${_bundle_unguarded[@]}"; do
    case $PWD/ in "$name"/*) return 0 ;; esac
  done
  for name in ${_bundle_scripts[@]+"${_bundle_scripts[@]}"}; do
    [[ " $1 " == *" $name "* || " $1 " == *" ./$name "* ]] || continue
    case $1 in cp\\ * | rsync\\ * | rm\\ * | \\[*) continue ;; esac
    if [ -f "$name" ] && ! cmp -s "$name" "$_bundle_cwd/$name"; then
      printf '%s\\0' "the job runs $PWD/$name, which differs from the project's" \\
        "name it as \\"\\$SLURM_SUBMIT_DIR\\"/$name; or, to run that one, add --exclude $PWD" \\
        >"$_bundle_stop_file"
      kill -KILL 0
    fi
  done
}
"""
# A DEBUG trap runs before every command, so no way of changing these variables gets past it.
_KEEP_PYTHON = f"""
{SKIP}() {{ echo "note: \\`$*\\` is skipped: the job has its venv" >>"$_bundle_log"; }}

_bundle_keep_python() {{
  export BASH_ENV=$_bundle_bash_env  # A site's startup files set it for Lmod.
  local now=$PATH:${{PYTHONPATH-}}:${{PYTHONHOME-}}:${{LD_LIBRARY_PATH-}}
  [ "$now" != "${{_bundle_seen-}}" ] || return 0
  case $PATH: in "$_bundle_programs":*) ;; *) PATH=$_bundle_programs:$PATH ;; esac
  unset PYTHONHOME
  [ -z "$_bundle_venv" ] || export VIRTUAL_ENV=$_bundle_venv
  # The venv's Python may need the libraries of a module that has been unloaded.
  if [[ $_bundle_libraries && :${{LD_LIBRARY_PATH-}}: != *:"$_bundle_libraries":* ]]; then
    export LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}$_bundle_libraries
  fi
  if [[ $_bundle_cuda && ${{LD_LIBRARY_PATH-}}: != "$_bundle_cuda":* ]]; then
    export LD_LIBRARY_PATH=$_bundle_cuda${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}
  fi
  # The host's packages are searched after the job's own.
  if [[ $_bundle_has_pins && ${{PYTHONPATH-}} == *-packages* ]]; then
    local rest=$PYTHONPATH: folder kept=
    while [ -n "$rest" ]; do
      folder=${{rest%%:*}} rest=${{rest#*:}}
      case $folder in
        "$_bundle_run"/*) kept=$kept:$folder ;;
        /*-packages*) export {SITE_PATH_VARIABLE}=${{{SITE_PATH_VARIABLE}-}}:$folder ;;
        *) kept=$kept:$folder ;;
      esac
    done
    PYTHONPATH=${{kept#:}}
  fi
  _bundle_seen=$PATH:${{PYTHONPATH-}}::${{LD_LIBRARY_PATH-}}
}}
# Its last argument is `$_`, which bash then sets again.
_bundle_before() {{ _bundle_keep_python; _bundle_stop_old_code "$1"; }}

# A container and the host's own scripts keep the Python that they choose.
if [ "${{APPTAINER_CONTAINER-}}${{SINGULARITY_CONTAINER-}}" = "$_bundle_container" ]; then
  case ${{BASH_EXECUTION_STRING+-}}$0 in
    "$_bundle_run"/* | "$_bundle_work"/* | [!/]*)
      _bundle_trap='{{ _bundle_before "$BASH_COMMAND" "$_"; }} 2>/dev/null; '
      set -T
      trap "$_bundle_trap" DEBUG ;;
  esac
fi
"""
_OF_SLURM = ("srun", "scontrol")
_THAT_COPY_LINKS = ("cp", "rsync", "tar", "find")


def module_functions(run: Run) -> str:
    pairs = (f"{name}={other}" for name, other in run.spec.replaced_modules.items())
    return f"_bundle_replaced=({shlex.join(pairs)})\n{_MODULES}"


def set_up_shell(run: Run, venv: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Writes the files that the script's shell needs, and returns the variables that name them."""
    first = [str(run.work / PROGRAMS), str(venv / "bin")]
    if stand_ins := dict(_stand_ins(run, environment)):
        first.insert(0, str(_write_stand_ins(run, stand_ins)))
    containers = ("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
    file = run.inputs_file.parent / rundir.SHELL_SETUP
    settings = {
        "bash_env": re.sub(r"([$`\\])", r"\\\1", str(file)),  # Bash expands that variable.
        "programs": os.pathsep.join(first),
        "venv": environment.get("VIRTUAL_ENV", ""),
        "has_pins": "" if run.spec.venv else "yes",
        "libraries": environment.get("LD_LIBRARY_PATH", ""),
        "cuda": cuda_libraries(venv),
        "container": "".join(environment.get(name, "") for name in containers),
        "run": str(run.folder),
        "work": str(run.work),
        "cwd": str(run.cwd),
        "log": str(run.log),  # The script's own errors may go to a file that is a result.
        "stop_file": str(run.task / rundir.GUARD_STOP),
    }
    unguarded = (str(run.folder), str(run.work), *run.excluded_host_folders)
    lines = [_ONCE_IN_BASH]
    lines += [f"_bundle_{name}={shlex.quote(value)}" for name, value in settings.items()]
    lines.append(f"_bundle_unguarded=({shlex.join(unguarded)})")
    lines.append(f"_bundle_scripts=({shlex.join(_guarded_scripts(run))})")
    if sites_own := environment.get("BASH_ENV"):  # Lmod defines `module` there.
        lines.append("[ ! -r {0} ] || . {0}".format(shlex.quote(sites_own)))
    lines += [module_functions(run), _STOP_OLD_CODE, _KEEP_PYTHON]
    records.publish(file, os.fsencode("\n".join(lines)))
    rest = (folder for folder in environment["PATH"].split(os.pathsep) if folder not in first)
    variables = {
        "BASH_ENV": settings["bash_env"],
        "_bundle_setup": str(file),
        "PATH": os.pathsep.join([*first, *rest]),
    }
    if run.spec.homes:  # A sweep's point starts the script by itself.
        variables |= scheduler_variables(run, facts_of(run, run.index))
    return variables | _mpi_variables(venv, environment)


def _mpi_variables(venv: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Without these, each rank that `srun` starts with the venv's own MPI would run alone."""
    if (venv / "bin/mpiexec.hydra").exists():
        # MPICH's address for UCX can be longer than the 1,024 bytes that Slurm reads of a line.
        network = environment.get("MPIR_CVAR_CH4_NETMOD", "ofi")
        return {"SLURM_MPI_TYPE": "pmi2", "MPIR_CVAR_CH4_NETMOD": network}
    return {"SLURM_MPI_TYPE": "pmix"} if (venv / "bin/prterun").exists() else {}


def _guarded_scripts(run: Run) -> list[str]:
    """The project's shell scripts and programs, by their paths from the job's folder."""
    manifest = run.manifest
    if not run.spec.is_guarded or run.spec.workdir:
        return []
    programs = {file.path for file in manifest.files if file.executable}
    scripts = (
        s for s in manifest.sources if s.place.endswith(".sh") or SOURCES + s.path in programs
    )
    return [os.path.relpath(source.place, manifest.cwd) for source in scripts]


def _stand_ins(run: Run, environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each program that the script gets in place of the host's, with the call that it makes."""
    if run.spec.script.scheduler == "slurm" and run.spec.scheduler != "slurm":
        yield from ((name, f"{name}(sys.argv[1:])") for name in _OF_SLURM)
    inputs = read_if_there(rundir.Inputs, run.inputs_file)
    places = set(inputs.links if inputs else ()) - set(run.manifest.venv_links)
    links = sorted(str(run.work / place) for place in places)
    for name in _THAT_COPY_LINKS if links else ():
        if program := shutil.which(name, path=environment["PATH"]):
            yield name, f"follow_links({program!r}, {links!r}, sys.argv[1:])"


def _write_stand_ins(run: Run, calls: Mapping[str, str]) -> Path:
    folder = run.inputs_file.parent / rundir.STAND_INS
    folder.mkdir(exist_ok=True)
    for name, call in calls.items():
        code = (
            f"import sys; sys.path.insert(0, {str(run.runner)!r}); "
            f"from bundle_runner.job_scripts import stand_ins; sys.exit(stand_ins.{call})"
        )
        command = shlex.join([sys.executable, "-IS", "-c", code])
        with records.replacing(folder / name) as file:
            file.write(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
            os.fchmod(file.fileno(), 0o755)
    return folder
