"""Importing this makes `ray.init()` join the job's Ray, in a Python that a command has started."""

from bundle_runner.calls.import_hook import after_import
from bundle_runner.calls.ray_driver import redirect_ray_init

after_import("ray", redirect_ray_init)  # Importing Ray takes a second, and most programs never do.
