"""Finds a function's main loop, and shows from its source that the iterations are independent."""

from bundler.parallel.main_loop import find_main_loop, loop_to_split
from bundler.parallel.tree import NotSplittable

__all__ = ["NotSplittable", "find_main_loop", "loop_to_split"]
