"""What libraries keep for a whole process, and a call must have as its caller did.

That is their global random generators, and the settings that change what they compute. A call's
pickles hold it, and stored pickles name `apply_settings` and `starting_from`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Union

from bundle_runner.calls.import_hook import after_import
from bundle_runner.values.settings import SETTINGS
from bundle_runner.wrappers.random_generators import (
    get_state,
    global_generator,
    set_state,
)

Settings = Mapping[str, Any]
Generators = Mapping[str, Union[bytes, int]]  # By module: a whole state, or a seed.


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
        values = {name: SETTINGS[name].default for name in self._settings} | dict(settings)
        self._settings = settings
        for name, value in values.items():
            self._once_imported(SETTINGS[name].module, name, functools.partial(_write, name, value))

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
    SETTINGS[name].write(module, value)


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


def given_generators() -> Generators:
    return _JOB.generators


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
