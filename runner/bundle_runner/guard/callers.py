"""Who has called a function that the guard watches."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_STANDARD_LIBRARY = (f"{os.path.dirname(os.__file__)}/", "<frozen ")
_OURS = ("bundle_runner.guard", "bundle_runner.downloads", "bundle_runner.calls.import_hook")
# These tools search for code, settings and earlier runs, which does not change the job's result.
_TOOLS = {
    *("importlib.metadata", "importlib_metadata", "pkg_resources", "setuptools", "pkgutil", "site"),
    *("zipimport", "traceback", "warnings", "_py_warnings", "inspect", "pdb"),
    *("_pytest", "coverage", "IPython", "ipykernel", "jedi", "traitlets", "jupyter_core"),
    *("git", "wandb", "mlflow", "bundle_runner"),
}
# A tool that is asked for what earlier runs have stored does change the result.
_ASKS_FOR_RUNS = ("search_", "load_", "download_")
# Under Slurm, Lightning lists its folder for what it saved before this very job was requeued.
_OWN_SEARCHES = ("_hpc_resume_path", "hpc_save_path")
# Hugging Face's libraries list the folder that they save a model to, to remove its old shards.
_REPLACES_MODEL = ("save_pretrained", "save_torch_state_dict", "save_model")
_SAVES = ("save", "write", "imwrite", "imsave", "dump", "to_", "export", "copy", "move")


class Caller:
    def __init__(self, work: str) -> None:
        self._work = f"{work}/"
        frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
        frames = []
        while frame:
            if not _module_of(frame).startswith(_OURS):
                frames.append(frame)
            frame = frame.f_back
        self._frames = frames
        count = next((i for i, each in enumerate(frames) if not _is_standard(each)), len(frames))
        self._standard, self._first = frames[:count], frames[count : count + 1]

    @property
    def is_project(self) -> bool:
        """Whether the project's own code made the call, perhaps through the standard library."""
        return any(map(self._is_in_project, self._first))

    @property
    def is_tool(self) -> bool:
        if self.is_project:
            return any(map(_is_tool, self._standard))
        library = self._library_frames()
        if any(frame.f_code.co_name in _OWN_SEARCHES for frame in library):
            return True
        asked = (f.f_code.co_name for f in library if _module_of(f).startswith("mlflow"))
        is_asked = any(name.startswith(_ASKS_FOR_RUNS) for name in asked)
        return not is_asked and any(map(_is_tool, (*self._standard, *self._first)))

    @property
    def is_runner(self) -> bool:
        return any(_module_of(frame).startswith("bundle_runner.") for frame in self._first)

    @property
    def is_saving(self) -> bool:
        """Whether a library is saving a file. Many libraries test for the file first."""
        names = (frame.f_code.co_name.lstrip("_") for frame in self._library_frames())
        return any(name.startswith(_SAVES) for name in names)

    @property
    def is_replacing_model(self) -> bool:
        is_direct = not (self.is_project or self._standard)
        return is_direct and any(frame.f_code.co_name in _REPLACES_MODEL for frame in self._first)

    def within(self, *functions: str) -> FrameType | None:
        """The outermost frame of these functions of the standard library, if the call is theirs."""
        return next((f for f in self._standard[::-1] if f.f_code.co_name in functions), None)

    @property
    def is_glob(self) -> bool:
        is_pathlibs = self.within("_select_from", "_iterate_directories")
        return bool(is_pathlibs) or any(_module_of(f) == "glob" for f in self._standard)

    @property
    def line(self) -> str:
        """The project's last line on the way here, and the library that it called, if any."""
        own = next(filter(self._is_in_project, self._frames), None)
        library = "" if self.is_project else "".join(map(_module_of, self._first))
        if own is None:
            return library or "Python"
        line = f"{own.f_code.co_filename.removeprefix(self._work)}:{own.f_lineno}"
        return f"{line}, through {library}," if library else line

    def _library_frames(self) -> list[FrameType]:
        """The frames between the call and the project's own code."""
        own = (index for index, frame in enumerate(self._frames) if self._is_in_project(frame))
        return self._frames[: next(own, None)]

    def _is_in_project(self, frame: FrameType) -> bool:
        name = frame.f_code.co_filename
        is_main = _module_of(frame) in ("__main__", "__mp_main__") and "/bin/" not in name
        return (is_main and "/runner.pyz" not in name) or name.startswith(self._work)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_standard(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return name.startswith(_STANDARD_LIBRARY) and "-packages/" not in name


def _is_tool(frame: FrameType) -> bool:
    parts = _module_of(frame).split(".")
    return parts[0] in _TOOLS or ".".join(parts[:2]) in _TOOLS
