"""The settings that libraries keep for a whole process, and that change what they compute."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from bundle_runner.wrappers.random_generators import TENSORFLOW_CONTEXT

_NUMPY_PRINTING = {
    "precision": 8,
    "threshold": 1000,
    "edgeitems": 3,
    "linewidth": 75,
    "suppress": False,
    "floatmode": "maxprec",
    "sign": "-",
    "nanstr": "nan",
    "infstr": "inf",
    "legacy": False,
    "formatter": None,
}
_MATPLOTLIB_DISPLAY = ("backend", "backend_fallback", "interactive")  # They stay with each machine.


class Setting(NamedTuple):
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


def _read_matplotlib(matplotlib: Any) -> dict[str, object]:
    """As plain values where possible, so that a job that never draws needs no matplotlib."""
    start, changed = matplotlib.rcParamsOrig, {}
    for name, value in dict.items(matplotlib.rcParams):
        if name not in _MATPLOTLIB_DISPLAY and value != dict.get(start, name):
            text = repr(value) if name == "axes.prop_cycle" else value
            changed[name] = value.value if isinstance(value, enum.Enum) else text
    return changed


def _write_matplotlib(matplotlib: Any, changed: dict[str, object]) -> None:
    undone = {name: matplotlib.rcParamsOrig[name] for name in _read_matplotlib(matplotlib)}
    matplotlib.rcParams.update(undone | changed)


def _read_pandas(pandas: Any) -> dict[str, object]:
    """`get_option` would warn of each option that is deprecated."""
    config, changed = vars(sys.modules["pandas._config.config"]), {}
    for name, option in config["_registered_options"].items():
        if (value := reduce(getitem, name.split("."), config["_global_config"])) != option.defval:
            changed[name] = value
    return changed


def _write_pandas(pandas: Any, changed: dict[str, object]) -> None:
    for name in _read_pandas(pandas):
        pandas.reset_option(f"^{name}$")
    for name, value in changed.items():
        pandas.set_option(name, value)


def _sklearn_defaults() -> dict[str, object]:
    return dict(vars(sys.modules["sklearn._config"])["_global_config"])


SETTINGS = {
    "decimal context": Setting(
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
    "numpy errors": Setting(
        "numpy",
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda numpy: numpy.geterr(),
        lambda numpy, modes: numpy.seterr(**modes),
    ),
    "numpy print options": Setting(
        "numpy",
        _NUMPY_PRINTING,
        lambda numpy: {k: v for k, v in numpy.get_printoptions().items() if k in _NUMPY_PRINTING},
        lambda numpy, options: numpy.set_printoptions(**options),
    ),
    "mpmath precision": Setting(
        "mpmath",
        53,
        lambda mpmath: mpmath.mp.prec,
        lambda mpmath, bits: setattr(mpmath.mp, "prec", bits),
    ),
    "matplotlib rcParams": Setting("matplotlib", {}, _read_matplotlib, _write_matplotlib),
    "pandas options": Setting("pandas", {}, _read_pandas, _write_pandas),
    "scikit-learn config": Setting(
        "sklearn",
        {},
        lambda sklearn: dict(sorted(sklearn.get_config().items() - _sklearn_defaults().items())),
        lambda sklearn, changed: sklearn.set_config(**_sklearn_defaults() | changed),
    ),
    "torch dtype": Setting(
        "torch",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "torch gradients": Setting(
        "torch",
        True,
        lambda torch: torch.is_grad_enabled(),
        lambda torch, is_on: torch.set_grad_enabled(is_on),
    ),
    "torch matmul precision": Setting(
        "torch",
        "highest",
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, name: torch.set_float32_matmul_precision(name),
    ),
    "torch determinism": Setting(
        "torch",
        0,
        lambda torch: torch.get_deterministic_debug_mode(),
        lambda torch, mode: torch.set_deterministic_debug_mode(mode),
    ),
    "cudnn determinism": Setting(
        "torch",
        False,
        lambda torch: torch.backends.cudnn.deterministic,
        lambda torch, is_on: setattr(torch.backends.cudnn, "deterministic", is_on),
    ),
    "cudnn benchmark": Setting(
        "torch",
        False,
        lambda torch: torch.backends.cudnn.benchmark,
        lambda torch, is_on: setattr(torch.backends.cudnn, "benchmark", is_on),
    ),
    "tensorflow seed": Setting(
        "tensorflow",
        None,
        lambda _: getattr(sys.modules[TENSORFLOW_CONTEXT].context_safe(), "_seed", None),
        lambda tensorflow, number: tensorflow.random.set_seed(number),
    ),
    "keras dtype": Setting(
        "keras",
        "float32",
        lambda keras: keras.backend.floatx(),
        lambda keras, name: keras.backend.set_floatx(name),
    ),
    "keras precision": Setting(
        "keras",
        None,
        _read_keras_policy,
        lambda keras, name: keras.mixed_precision.set_global_policy(name or keras.backend.floatx()),
    ),
    "jax precision": Setting(
        "jax",
        False,
        lambda jax: jax.config.jax_enable_x64,
        lambda jax, is_on: jax.config.update("jax_enable_x64", is_on),
    ),
}


def changed_settings() -> dict[str, object]:
    """Those of this process that differ from their defaults."""
    changed = {}
    for name, setting in SETTINGS.items():
        if setting.module in sys.modules:
            # An old release lacks some, and torch refuses to sum up a precision set by back end.
            with suppress(AttributeError, KeyError, RuntimeError):
                if (value := setting.read(sys.modules[setting.module])) != setting.default:
                    changed[name] = value
    return changed
