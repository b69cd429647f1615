"""Pickles arguments and live functions, and learns from doing so what the job will need."""

from typing import Any

Arguments = dict[Any, object]  # By position or by keyword.
Pieces = list[memoryview]  # Together they are one pickle.
