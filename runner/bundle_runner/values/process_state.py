"""What libraries keep for a whole process, and a call must have as its caller did.

That is their global random generators, and the settings that change what they compute. A call's
pickles hold it, and stored pickles name `apply_settings` and `starting_from`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Union

from bundle_runner.calls.import_hook import after_import
from bundle_runner.wrappers.random_generators import (
    TENSORFLOW_CONTEXT,
    get_state,
    global_generator,
    set_state,
)

Settings = Mapping[str, Any]
Generators = Mapping[str, Union[bytes, int]]  # By module: a whole state, or a seed.


class _Setting(NamedTuple):
    module: str
    default: object
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object]


def _read_decimal(decimal: Any) -> object:
    context = decimal.getcontext()
    traps = sorted(signal.__name__ for signal, is_set in context.traps.items() if is_set)
    return context.prec, context.rounding, context.Emin, context.Emax, traps


def _write_decimal(decimal: Any, value: Any) -> None:
    *numbers, traps = value
    decimal.setcontext(decimal.Context(*numbers, traps=[getattr(decimal, name) for name in traps]))


def _read_keras_policy(keras: Any) -> object:
    """`global_policy()` would store a policy, and a later `set_floatx` would have no effect."""
    state = sys.modules["keras.src.backend.common.global_state"]
    name = getattr(state.get_global_attribute("dtype_policy"), "name", None)
    return None if name == keras.backend.floatx() else name


_SETTINGS = {
    "decimal context": _Setting(
        "decimal",
        (
            28,
            "ROUND_HALF_EVEN",
            -999999,
            999999,
            ["DivisionByZero", "InvalidOperation", "Overflow"],
        ),
        _read_decimal,
        _write_decimal,
    ),
    "numpy errors": _Setting(
        "numpy",
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda numpy: numpy.geterr(),
        lambda numpy, modes: numpy.seterr(**modes),
    ),
    "torch dtype": _Setting(
        "torch",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "torch gradients": _Setting(
        "torch",
        True,
        lambda torch: torch.is_grad_enabled(),
        lambda torch, is_on: torch.set_grad_enabled(is_on),
    ),
    "torch matmul precision": _Setting(
        "torch",
        "highest",
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, name: torch.set_float32_matmul_precision(name),
    ),
    "torch determinism": _Setting(
        "torch",
        0,
        lambda torch: torch.get_deterministic_debug_mode(),
        lambda torch, mode: torch.set_deterministic_debug_mode(mode),
    ),
    "cudnn determinism": _Setting(
        "torch",
        False,
        lambda torch: torch.backends.cudnn.deterministic,
        lambda torch, is_on: setattr(torch.backends.cudnn, "deterministic", is_on),
    ),
    "tensorflow seed": _Setting(
        "tensorflow",
        None,
        lambda _: getattr(sys.modules[TENSORFLOW_CONTEXT].context_safe(), "_seed", None),
        lambda tensorflow, number: tensorflow.random.set_seed(number),
    ),
    "keras dtype": _Setting(
        "keras",
        "float32",
        lambda keras: keras.backend.floatx(),
        lambda keras, name: keras.backend.set_floatx(name),
    ),
    "keras precision": _Setting(
        "keras",
        None,
        _read_keras_policy,
        lambda keras, name: keras.mixed_precision.set_global_policy(name or keras.backend.floatx()),
    ),
    "jax precision": _Setting(
        "jax",
        False,
        lambda jax: jax.config.jax_enable_x64,
        lambda jax, is_on: jax.config.update("jax_enable_x64", is_on),
    ),
}


def changed_settings() -> dict[str, object]:
    """Those of this process that differ from their defaults."""
    changed = {}
    for name, setting in _SETTINGS.items():
        if setting.module in sys.modules:
            # An old release lacks some, and torch refuses to sum up a precision set by back end.
            with suppress(AttributeError, KeyError, RuntimeError):
                if (value := setting.read(sys.modules[setting.module])) != setting.default:
                    changed[name] = value
    return changed


def seed(generator: Any, number: int) -> None:
    if hasattr(generator, "manual_seed"):
        generator.manual_seed(number)
    else:  # NumPy takes a large seed only in parts.
        generator.seed(number if hasattr(generator, "getstate") else divmod(number, 2**32))


class _Job:
    """The job's side. It imports no library, and acts on each once the program has."""

    def __init__(self) -> None:
        self.next_call: tuple[Settings, Generators] = ({}, {})
        self.generators: Generators = {}  # The running call's.
        self._settings: Settings = {}
        self._waiting: dict[str, dict[str, Callable[[Any], object]]] = {}  # By module.

    def use_settings(self, settings: Settings) -> None:
        """Those that an earlier call was given, and this one is not, return to their defaults."""
        values = {name: _SETTINGS[name].default for name in self._settings} | dict(settings)
        self._settings = settings
        for name, value in values.items():
            self._once_imported(
                _SETTINGS[name].module, name, functools.partial(_write, name, value)
            )

    def use_generators(self, generators: Generators) -> None:
        self.generators = generators
        for module, state in generators.items():
            self._once_imported(module, "generator", functools.partial(_restore, module, state))

    def _once_imported(self, module: str, name: str, action: Callable[[Any], object]) -> None:
        def act() -> None:
            for each in self._waiting.pop(module).values():
                each(sys.modules[module])

        is_first = module not in self._waiting
        self._waiting.setdefault(module, {})[name] = action
        if is_first:
            after_import(module, act)


def _write(name: str, value: object, module: Any) -> None:
    _SETTINGS[name].write(module, value)


def _restore(name: str, state: bytes | int, module: Any) -> None:
    if (generator := global_generator(name)) is None:  # The project has a module of that name.
        return
    if isinstance(state, bytes):
        set_state(generator, state)
    else:
        seed(generator, state)
    if name == "torch":  # `torch.manual_seed` seeds the GPUs too.
        module.cuda.manual_seed_all(generator.initial_seed())


_JOB = _Job()


def apply_settings(settings: Settings) -> Settings:
    """The first step of a pickle, since a precision decides what its arrays are loaded as."""
    _JOB.use_settings(settings)
    return settings


def starting_from(settings: Settings, generators: Generators, arguments: object) -> object:
    _JOB.next_call = settings, generators
    return arguments


def enter_call() -> None:
    """Called once the function and its arguments are loaded, since imports may draw numbers."""
    (settings, generators), _JOB.next_call = _JOB.next_call, ({}, {})
    _JOB.use_settings(settings)
    _JOB.use_generators(generators)


def states_after_call() -> dict[str, bytes | None]:
    """Of each generator that the call was given. None if the job never imported its library."""
    found = {module: global_generator(module) for module in _JOB.generators}
    if found.get("torch") is not None and sys.modules["torch"].cuda.is_initialized():
        _change_seed_for_gpus(found["torch"])
    return {module: None if each is None else get_state(each) for module, each in found.items()}


def _change_seed_for_gpus(generator: Any) -> None:
    """The GPUs' states stay in the job, so the next call would draw the same numbers there.

    They start from the seed that the CPU's state begins with. Changing it leaves the CPU's stream.
    """
    state, number = generator.get_state(), (generator.initial_seed() * 1664525 + 1013904223) % 2**32
    state[:8] = state.new_tensor(list(number.to_bytes(8, sys.byteorder)))
    generator.set_state(state)
