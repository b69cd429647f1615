"""A call that loading a pickle makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Step:
    """Its arguments are worked out late: when all that comes before it has been pickled."""

    def __init__(
        self, function: Callable[..., object], arguments: Callable[[], tuple[Any, ...]]
    ) -> None:
        self.function, self.arguments = function, arguments

    @classmethod
    def of(cls, function: Callable[..., object], *arguments: object) -> Step:
        return cls(function, lambda: arguments)

    def __reduce__(self) -> Any:
        return self.function, self.arguments()
