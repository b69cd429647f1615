"""Tells a variable that describes this machine from one that is a setting of the program."""

from __future__ import annotations

import fnmatch
import os
import re
import shlex
from collections.abc import Mapping

from bundle_runner.formats.rundir import DOTENV_VARIABLE
from bundler.project.secrets import looks_secret

# A prefix is listed only where it is a tool's own: `TERM*` would hide a program's TERMINAL_COST.
_MACHINE_NAMES = {
    "the login and its shell": """
        _ HOME USER USERNAME LOGNAME LNAME UID EUID GID SHELL SHLVL PWD OLDPWD HOSTNAME HOSTTYPE
        MACHTYPE OSTYPE MAIL PS[0-4] PROMPT_COMMAND IFS CDPATH HIST*SIZE HISTFILE HISTCONTROL
        HISTTIMEFORMAT BASH BASH_* BASHOPTS SHELLOPTS ZSH ZSH_* ZDOTDIR FISH_* STARSHIP_* DIRENV_*
        ATUIN_* SUDO_* SSH_* GPG_* GNUPGHOME KRB5* MOTD_SHOWN INVOCATION_ID JOURNAL_STREAM
        SYSTEMD_* DEBIAN_FRONTEND DEBUGINFOD_URLS WSL_* WSLENV container MAKELEVEL MAKEFLAGS MFLAGS
    """,
    "the terminal": """
        TERM TERMCAP TERMINFO* TERM_PROGRAM* TERM_SESSION_ID TERMINAL_EMULATOR TERMINAL_WIDTH
        COLORTERM COLORFGBG COLUMNS LINES NO_COLOR FORCE_COLOR CLICOLOR* PY_COLORS PYTHON_COLORS
        TTY TTY_COMPATIBLE TTY_INTERACTIVE LS_COLORS LSCOLORS LESS LESSOPEN LESSCLOSE PAGER MANPAGER
        EDITOR VISUAL BROWSER TMUX TMUX_* STY ZELLIJ* ITERM_* KITTY_* KONSOLE_* ALACRITTY_*
        WEZTERM_* GHOSTTY_* VTE_VERSION WT_SESSION WT_PROFILE_ID INSIDE_EMACS
    """,
    "the desktop and its editors": """
        DISPLAY WAYLAND_DISPLAY XAUTHORITY XMODIFIERS WINDOWID WINDOWPATH XDG_* DBUS_* DESKTOP_*
        GDMSESSION SESSION_MANAGER GNOME_* KDE_* GTK_* GDK_* GIO_* QT_* PULSE_* __CF* XPC_*
        COMMAND_MODE SECURITYSESSIONID LaunchInstanceID VSCODE_* PYCHARM_* PYDEVD_* DEBUGPY_*
        JPY_* JUPYTER_* JUPYTERHUB_* IPYTHONDIR COLAB_*
    """,
    "the locale": "LANG LANGUAGE LC_* LOCPATH PYTHONIOENCODING PYTHONUTF8 PYTHONCOERCECLOCALE",
    "the network": """
        HTTP_PROXY HTTPS_PROXY FTP_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy ftp_proxy
        all_proxy no_proxy SSL_CERT_* *_CA_BUNDLE NODE_EXTRA_CA_CERTS *_SOCKET_IFNAME NCCL_IB_*
        UCX_* FI_PROVIDER DOCKER_* KUBECONFIG
    """,
    "where programs and their caches are": """
        PATH MANPATH INFOPATH FPATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH
        PKG_CONFIG_PATH CMAKE_PREFIX_PATH CLASSPATH LD_* DYLD_* TMPDIR TMP TEMP SCRATCH APPDATA
        LOCALAPPDATA USERPROFILE CC CXX FC CFLAGS CXXFLAGS CPPFLAGS LDFLAGS JAVA_HOME SPARK_HOME
        CUDA_HOME CUDA_PATH CUDA_ROOT CUDA_CACHE_PATH ROCM_HOME ROCM_PATH HF_HOME HF_*_CACHE
        HUGGINGFACE_HUB_CACHE TRANSFORMERS_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR KERAS_HOME
        NLTK_DATA TIKTOKEN_CACHE_DIR DATA_GYM_CACHE_DIR SCIKIT_LEARN_DATA WANDB_DATA_DIR
        TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR NUMBA_CACHE_DIR JAX_COMPILATION_CACHE_DIR
        WANDB_CACHE_DIR WANDB_CONFIG_DIR MPLCONFIGDIR JOBLIB_TEMP_FOLDER RAY_TMPDIR
    """,
    "threads and devices": """
        *_NUM_THREADS *_MAX_THREADS VECLIB_MAXIMUM_THREADS TF_NUM_*_THREADS OMP_* KMP_* GOMP_*
        MKL_THREADING_LAYER LOKY_MAX_CPU_COUNT MALLOC_* *_VISIBLE_DEVICES CUDA_DEVICE_ORDER
        CUDA_VERSION CUDA_MODULE_LOADING NVIDIA_* NV_* NCCL_VERSION GPU_DEVICE_ORDINAL
        JAX_PLATFORMS JAX_PLATFORM_NAME TORCH_CUDA_ARCH_LIST
    """,
    # Code for one kind of processor can crash on another.
    "the kind of processor": """
        OPENBLAS_CORETYPE OPENBLAS_L2_SIZE *_DEBUG_CPU_TYPE BLIS_ARCH_TYPE NPY_*_CPU_FEATURES
        ATEN_CPU_CAPABILITY NUMBA_CPU_* HSA_OVERRIDE_GFX_VERSION
    """,
    "this Python, package managers and tools": """
        PYTHONPATH PYTHONHOME PYTHONSTARTUP PYTHONUSERBASE PYTHONNOUSERSITE PYTHONUNBUFFERED
        PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX PYTHONFAULTHANDLER PYTHONBREAKPOINT
        PYTHON_VERSION PYTHON_SHA256 PYTHON_BASIC_REPL __PYVENV_LAUNCHER__ VIRTUAL_ENV*
        _OLD_VIRTUAL_* PIP_* PIPX_* PIPENV_* UV UV_* POETRY_* PDM_* HATCH_* PIXI_* PYENV_* CONDA_*
        _CONDA_* _CE_* CONDARC MAMBA_* HOMEBREW_* NIX_* ASDF_* MISE_* NVM_* NPM_CONFIG_*
        npm_config_* CARGO_* RUSTUP_* GOPATH GOROOT GOPROXY GIT_* MODULEPATH* MODULESHOME MODULES_*
        LOADEDMODULES _LMFILES_ _ModuleTable* LMOD_* __LMOD_* SPACK_* EBROOT* EBVERSION* APPTAINER*
        SINGULARITY* PYTEST_CURRENT_TEST PYTEST_VERSION PYTEST_XDIST_* COVERAGE_PROCESS_*
        COVERAGE_FILE COV_CORE_* BUNDLE_*
    """,
    "schedulers and launchers": """
        SLURM_* SLURMD_* SBATCH_* SRUN_* SALLOC_* PBS_* LSB_* LSF_* SGE_* NSLOTS PE_HOSTFILE JOB_ID
        KUBERNETES_* JOB_COMPLETION_INDEX SKYPILOT_* SUBMITIT_* RANK LOCAL_RANK NODE_RANK GROUP_RANK
        ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_* OMPI_* PMI_*
        PMIX_* I_MPI_* MPICH_* HYDRA_BOOTSTRAP* HYDRA_LAUNCHER* RAY_ADDRESS RAY_AUTH_* CI
        GITHUB_ACTION* GITHUB_WORKSPACE GITHUB_OUTPUT GITHUB_ENV GITHUB_STEP_SUMMARY GITLAB_CI
    """,
}
_NAMES = set(" ".join(_MACHINE_NAMES.values()).split())
# Compiling one pattern for them all would take 10 ms.
_PREFIXES = tuple(name[:-1] for name in _NAMES if name.find("*") == len(name) - 1)
_PATTERNS = [name for name in _NAMES if "*" in name[:-1] or "[" in name]


def describes_machine(name: str) -> bool:
    """Such a variable never travels, and a job that lacks it is not stopped."""
    is_listed = name in _NAMES or name.startswith(_PREFIXES)
    return is_listed or any(fnmatch.fnmatchcase(name, pattern) for pattern in _PATTERNS)


def settings_here() -> dict[str, str]:
    """This process's variables that a job gets if it reads them."""
    own = ((name, value) for name, value in os.environ.items() if not describes_machine(name))
    return {name: value for name, value in own if not looks_secret(name, value)}


def plain_name(name: str) -> str:
    """Removes the prefix that marks a job's variable as a line of a `.env` file."""
    return re.sub(f"^{DOTENV_VARIABLE}", r"\3", name)


def describe_variables(variables: Mapping[str, str]) -> str:
    return " ".join(f"{plain_name(k)}={shlex.quote(v)}" for k, v in sorted(variables.items()))
