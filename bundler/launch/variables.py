"""Gives a job the values of the variables that its bundle reads."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Manifest, Variable, canonical_name
from bundle_runner.formats.rundir import dotenv_variable
from bundle_runner.lazy import regex
from bundler.config.clusters import known_clusters, variable_prefix
from bundler.config.files import read_dotenv, read_text
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.launch.request import Request
from bundler.project.secrets import looks_secret, secret_named_in, secret_values, token_in
from bundler.project.variables import describes_machine, plain_name

LARGEST_VALUE = 32 << 10
_NAME = regex(r"[A-Za-z_][A-Za-z0-9_]*")
_OF_PYTHON = "PYTHONHASHSEED PYTHONOPTIMIZE PYTHONWARNINGS PYTHONINTMAXSTRDIGITS PYTHON_GIL TZ"
# TensorFlow sets the last four when it is imported, so a script that has imported it has them.
_OF_TENSORFLOW = (
    "TF_* XLA_* KERAS_* TF2_* TPU_ML_* HDF5_PLUGIN_PATH ENABLE_RUNTIME_UPTIME_TELEMETRY"
)
# A library reads the variables that start with its name. These libraries read others too.
_OF_LIBRARIES = {
    "torch": "PYTORCH_* CUBLAS_* CUDNN_* CUDA_* NCCL_* TORCHDYNAMO_* TORCHINDUCTOR_*",
    "jax": "XLA_* TF_CPP_*",
    "tensorflow": _OF_TENSORFLOW,
    "keras": _OF_TENSORFLOW,
    "numpy": "NPY_* MKL_* OPENBLAS_*",
    "matplotlib": "MPLBACKEND",
    "huggingface-hub": "HF_* HUGGINGFACE_* HUGGING_FACE_*",
    "hydra-core": "HYDRA_* OC_*",
    "lightning": "PL_*",
    "pytorch-lightning": "PL_* LIGHTNING_*",
    "protobuf": "PROTOCOL_BUFFERS_*",
    "grpcio": "GRPC_*",
    "botocore": "AWS_*",
    "scikit-learn": "SKLEARN_*",
    "comet-ml": "COMET_*",
}


def variables_to_send(manifest: Manifest, request: Request) -> dict[str, str]:
    asked, found = request.resources, {}
    refuse_secret_settings(asked.env, request.site.project)
    secrets = secret_values(request.site.project.variables)
    for name, value, where, stored_as in _wanted(manifest, request, secrets):
        is_given = name in asked.secrets or stored_as in asked.env
        is_withheld = stored_as == name and _is_not_exported(name, request)
        if is_given or is_withheld or _is_excluded(name, manifest, request):
            continue
        if _secret_in(name, value, secrets):
            message = f"{where} reads {name}, which is set here and looks like a secret"
            hint = f"send it in a private file with --secret {name}, or add --exclude {name}"
            raise BundleError(message, hint)
        if len(value) > LARGEST_VALUE:
            message = f"{where} reads {name}, which is over the limit of 32 kB"
            raise BundleError(message, f"put it in a file, or add --exclude {name}")
        found[stored_as] = value
    return found


def refuse_secret_settings(variables: Mapping[str, str], project: Project) -> None:
    secrets = secret_values(project.variables) if variables else {}
    for name, value in variables.items():
        if what := _secret_in(name, value, secrets):
            raise BundleError(
                f"--setenv {name} seems to hold {what}, which a job's script must not",
                f"set {name} in the environment or in .env, and give --secret {name}",
            )


def holds_only_logins(dotenv: Path, project: Project) -> bool:
    """Whether the file is for `bundle` alone, so that a job does not miss it."""
    prefixes = _login_prefixes(project)
    return all(name.startswith(prefixes) for name in read_dotenv(dotenv))


def lacking_variables(manifest: Manifest, request: Request, asked: Resources) -> dict[str, str]:
    """The variables that are set here and not in the job, each with the flag that sends it."""
    files = (file for _, file in _dotenv_files(manifest, request) if file.is_file())
    here = {name: value for file in files for name, value in read_dotenv(file).items()}
    settled = {*map(plain_name, asked.env), *asked.secrets}
    libraries = [each.name for each in _of_libraries(manifest)]
    for name, value in os.environ.items():
        if _is_machine_path(value, request.site.project) and _matches(name, libraries):
            settled.add(name)
    secrets = secret_values(request.site.project.variables)
    return {
        name: f"--secret {name}"
        if _secret_in(name, value, secrets)
        else f'--setenv {name}="${name}"'
        for name, value in (here | dict(os.environ)).items()
        if name not in settled
        and not describes_machine(name)
        and not _is_excluded(name, manifest, request)
        and (name in here or not _is_not_exported(name, request))
    }


def _wanted(
    manifest: Manifest, request: Request, secrets: Mapping[str, str]
) -> Iterator[tuple[str, str, str, str]]:
    """Yields each variable's name and value, its reader, and the name that the job stores."""
    project, own = request.site.project, [each for each in manifest.variables if not each.dotenv]
    libraries = list(_of_libraries(manifest))

    def reader_of(name: str, value: str) -> str | None:
        readers = own if _is_machine_path(value, project) else own + libraries
        return next((each.where for each in readers if fnmatch.fnmatchcase(name, each.name)), None)

    for name, value in sorted(os.environ.items()):
        is_setting = _NAME.fullmatch(name) and not describes_machine(name)
        if is_setting and (where := reader_of(name, value)):
            yield name, value, where, name
    for number, (variable, file) in enumerate(_dotenv_files(manifest, request)):
        if not file.is_file():
            continue
        exported = re.findall(r"(?m)^\s*export\s+(\w+)", read_text(file, is_strict=False))
        login_prefixes = _login_prefixes(project)
        for name, value in read_dotenv(file).items():
            # A secret that nothing is seen to read stays here, and the guard watches for it.
            is_private = _secret_in(name, value, secrets) or name.startswith(login_prefixes)
            where = reader_of(name, value) or (None if is_private else variable.where)
            if where and _NAME.fullmatch(name):
                yield name, value, where, dotenv_variable(number, name in exported, name)


def _of_libraries(manifest: Manifest) -> Iterator[Variable]:
    yield from (Variable(name, "Python") for name in _OF_PYTHON.split())
    sure = {"huggingface-hub"} if any(model.commit for model in manifest.models) else set()
    for pin in (pin for pin in manifest.requirements if not pin.optional or pin.key in sure):
        own = f"{canonical_name(pin.name).upper().replace('-', '_')}_*"
        others = _OF_LIBRARIES.get(canonical_name(pin.name).removesuffix("-cpu"), "").split()
        yield from (Variable(name, pin.name) for name in (own, *others))


def _dotenv_files(manifest: Manifest, request: Request) -> Iterator[tuple[Variable, Path]]:
    for variable in manifest.variables:
        if variable.dotenv:
            yield (
                variable,
                request.site.project.cwd / os.path.relpath(variable.dotenv, manifest.cwd),
            )


def _is_excluded(name: str, manifest: Manifest, request: Request) -> bool:
    return _matches(name, (*manifest.excluded, *request.code.content.exclude))


def _is_not_exported(name: str, request: Request) -> bool:
    exported = request.header.exported if request.header else None
    return exported is not None and name not in exported


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _secret_in(name: str, value: str, secrets: Mapping[str, str]) -> str | None:
    if token := token_in(value):
        return token
    if known := secret_named_in(value, secrets):
        return f"the value of {known}"
    return "a secret" if looks_secret(name, value) else None


def _login_prefixes(project: Project) -> tuple[str, ...]:
    return ("BUNDLE_", *(f"{variable_prefix(name)}_" for name in known_clusters(project)))


def _is_machine_path(value: str, project: Project) -> bool:
    """Whether the value is a path on this machine outside the project, as WANDB_DIR may be."""
    return value.startswith(("/", "~/")) and not project.inner_path(Path(value))
