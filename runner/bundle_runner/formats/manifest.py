"""`manifest.json`: all that can be said of a bundle without opening its other members."""

# Annotations are not postponed here: every job would have to compile them to read its records.

import re
from collections.abc import Iterable
from dataclasses import field, replace
from typing import Literal, Optional

from bundle_runner.formats import records
from bundle_runner.frozen import frozen

# A bundle has the first format that can hold it, so that earlier releases can ship it.
FUNCTION_FORMAT, COMMAND_FORMAT, DATA_FORMAT = 1, 2, 3
CONDA_FORMAT = 4  # Also for code that the host compiles.
OUTSIDE_DATA_FORMAT = 5
HEADER_FORMAT = 6
LINKS_FORMAT = 7  # For a pin from a page of links, and for a free-threaded Python.
MODELS_FORMAT = 8
FORMAT = MODELS_FORMAT
RUNNER_VERSION = 4
MOST_MANIFEST_BYTES = 64 << 20
MOST_MEMBERS = 200_000
MOST_MODEL_FILES, MOST_LISTED_FILES = 10_000, 100_000  # To send, and in a whole repository.
MOST_UNPACKED_BYTES = 256 << 30

MANIFEST = "manifest.json"
REQUIREMENTS = "requirements.txt"
PYTHON_VERSION = ".python-version"
RUNNER = "runner.pyz"
CALL = "calls/0.pkl"
FUNCTION = "calls/function.pkl"
SOURCES = "src/"
WHEELS = "wheels/"

LINKS = "links+"  # Before the address of a page or a folder of links, where an index's may stand.

# In the working folder: what travels from outside the project, and programs for the job's PATH.
LIBRARIES = "_libs"
PROGRAMS = f"{LIBRARIES}/bin"
# In a bundled job script, these stand for the job's copy of the project and for its venv.
PROJECT_ALIAS, VENV_ALIAS = "/BUNDLE_PROJECT", "/BUNDLE_VENV"
# The files that a package's build may read for its metadata.
# A change to one of them calls for no new build.
DESCRIPTIONS = r"(README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGE)[^/]*"


@frozen
class Parameter:
    """One parameter of the entry function."""

    name: str
    kind: Literal["positional", "either", "keyword", "*", "**"]
    required: bool
    # What `--arg` makes of its text, if the annotation is one of these.
    annotation: Optional[Literal["str", "bool", "int", "float", "Path"]] = None
    takes_none: bool = False
    default_type: Optional[Literal["str", "bool", "float"]] = None  # Where it has no annotation.


@frozen
class Entry:
    """The function or command that a bundle runs."""

    name: str  # module:qualname, or a command as it was typed.
    signature: str
    parameters: Optional[tuple[Parameter, ...]]  # None where the source does not show them.
    decorated: bool = False  # A decorator may have changed the parameters.
    # function: imported by name. method: called on a new instance. pickled: found in FUNCTION.
    kind: Literal["function", "method", "pickled", "command"] = "function"
    reads: tuple[str, ...] = ()  # The globals that it reads.
    unapplied: tuple[str, ...] = ()  # Options of its `@bundler.remote` that nothing has acted on.
    command: tuple[str, ...] = ()  # A program and its arguments, or one line for the shell.

    @property
    def module(self) -> str:
        return "" if self.command else self.name.partition(":")[0]

    @property
    def qualname(self) -> str:
        return "" if self.command else self.name.partition(":")[2]


@frozen
class Member:
    """One file in the archive."""

    path: str
    sha256: str
    size: int
    executable: bool = False


@frozen
class Source:
    """A file of the project, and where the job finds it."""

    path: str  # Inside src/.
    place: str  # Inside the working folder, which is laid out like the project.
    module: Optional[str] = None  # None for data.


@frozen
class Pin:
    """One distribution at an exact version."""

    name: str
    version: str
    direct: bool
    extras: tuple[str, ...] = ()
    url: Optional[str] = None
    hashes: tuple[str, ...] = ()
    optional: bool = False  # The job may not need it, and goes without if nobody can supply it.
    index: Optional[str] = None  # The only one that may be asked for it.
    from_conda: bool = False  # One of the conda packages holds it, so no index is asked.

    @property
    def key(self) -> str:
        return canonical_name(self.name)

    @property
    def spec(self) -> str:
        name = f"{self.name}[{','.join(self.extras)}]" if self.extras else self.name
        return f"{name} @ {self.url}" if self.url else f"{name}=={self.version}"

    @property
    def line(self) -> str:
        return self.spec + "".join(f" \\\n    --hash={digest}" for digest in self.hashes)


@frozen
class CondaPin:
    """One file of a conda channel."""

    name: str
    version: str
    build: str
    url: str  # CHANNEL/PLATFORM/FILE
    sha256: Optional[str]  # Some installers record none.
    direct: bool = False
    glibc: int = 0  # The minor version that it needs.

    @property
    def spec(self) -> str:
        return f"{self.name}={self.version}={self.build}"

    @property
    def channel(self) -> str:
        return self.url.rsplit("/", 2)[0]

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


@frozen
class Extension:
    """A package's compiled modules, which the host builds from the bundle's sources."""

    folder: str  # The place of its pyproject.toml or setup.py.
    backend: str  # As in PEP 517.
    backend_path: tuple[str, ...]
    inputs: tuple[str, ...]  # The places of the files whose change calls for another build.
    import_root: str  # The place that the built files go below.
    modules: tuple[str, ...]


@frozen
class Runtime:
    """What the runner adds to the requirements: `always`, and `ray` for a job that starts it."""

    always: tuple[Pin, ...] = ()
    ray: tuple[Pin, ...] = ()
    # Whether the pins name every dependency, so that the host has nothing to resolve.
    complete: bool = True
    ray_complete: bool = True
    # These two hold canonical names. Each of the first overwrites files of the pins before it.
    installed_last: tuple[str, ...] = ()
    built_in_venv: tuple[str, ...] = ()  # Their builds import other pins.


@frozen
class Argument:
    """A stored argument, as it is shown to a reader."""

    name: str  # A keyword, or a position in digits.
    summary: str


@frozen
class Global:
    """One that the function reads, and where the job gets its value."""

    name: str  # module.name
    value: Literal["sent", "imported"]


@frozen
class Edge:
    """One reason. Nodes read `kind:name`; the kinds are entry, module, file, code and dist."""

    source: str
    target: str
    why: str
    file: Optional[str] = None
    line: Optional[int] = None


@frozen
class Notice:
    """A warning or a note of the build."""

    code: str
    message: str
    hint: Optional[str] = None
    file: Optional[str] = None
    line: Optional[int] = None
    minor: bool = False  # A note with a warning's code: the job is unlikely to differ for it.


@frozen
class SureImport:
    """An import from outside the project, which the entry is sure to make."""

    module: str
    names: tuple[str, ...]
    where: str  # file:line
    # The project sets variables or patches a module, which may be what lets the import work.
    after_setup: bool = False


@frozen
class HostProgram:
    """One that the entry is sure to start, and that the bundle does not hold."""

    name: str
    where: str


@frozen
class HostInput:
    """A path outside the project that the job reads."""

    pattern: str  # A glob, which may start with `~`.
    path: str  # The file, or the folder that holds what the pattern matches.
    where: str
    is_on_laptop: bool = True  # If not, the pattern may also hold the host's variables.


@frozen
class Directive:
    """One option of a job script's header, or of the `sbatch` command before it."""

    scheduler: str
    # sbatch's long name for it. Another scheduler's option that has none keeps its own, as `-x`.
    name: str
    value: Optional[str]
    text: str  # As it is written.
    where: str  # file:line


@frozen
class SetupLine:
    """A command that loads modules, or that may decide which ones there are."""

    words: tuple[str, ...]
    where: str


@frozen
class JobScript:
    """What is known of an entry that is a shell script, or any file with a header."""

    path: str  # As the command names it. `sbatch --wrap` has none.
    header: tuple[Directive, ...] = ()
    uses_slurm: bool = False  # It reads Slurm's variables, or starts `srun`.
    requeues_itself: bool = False
    uses_own_log: bool = False  # It names sbatch's default output file, so that must be there.
    controls_tasks: bool = False  # It names an array's task to `scontrol` or `scancel`.
    environment: Optional[str] = None  # The venv or conda environment that it activates.
    uses_job_id: bool = False  # So each task of an array needs a job of its own.
    folder: Optional[str] = None  # Where the header has it start.
    setup: tuple[SetupLine, ...] = ()  # Those that are sure to run.
    # The host's own copies of the project, each with the place that it stands for.
    host_copies: dict[str, str] = field(default_factory=dict)
    unnamed_copies: tuple[str, ...] = ()  # Those of them that do not have the project's name.
    # The places that the job names and the laptop lacks, which those copies may have.
    absent_inputs: tuple[str, ...] = ()
    absent_outputs: tuple[str, ...] = ()
    # Globs of places that it reads and that cannot be linked. Those copies must have no more there.
    compared_inputs: tuple[str, ...] = ()


@frozen
class Variable:
    """An environment variable that the bundle reads. Its value belongs to each job."""

    name: str  # It may hold a `*`.
    where: str  # file:line
    dotenv: Optional[str] = None  # The place of the file that the code loads it from.


@frozen
class DataSet:
    """A file or folder that the host keeps by its content, and that the bundle only names."""

    path: str  # From the project's root. One outside it may be absolute, or start with `~`.
    place: str  # Inside the working folder.
    digest: str
    files: int
    size: int
    is_folder: bool
    has_times: bool = False  # Its files keep the times that they had, which its digest covers.


@frozen
class Model:
    """What a library would download. The host keeps its files, which the bundle only names."""

    name: str  # A repository of the Hub, or a path inside another library's folder.
    where: str  # file:line, or what else names it.
    files: tuple[Member, ...] = ()
    library: str = "hub"  # As in `downloads/libraries.py`.
    # The other fields are for the Hub.
    kind: Literal["model", "dataset"] = "model"
    revision: str = "main"  # As the code asks for it.
    commit: str = ""
    other_files: Optional[tuple[str, ...]] = None  # The rest of the repository. None is unknown.
    needs_token: bool = False

    @property
    def flag(self) -> str:
        """As `--model` takes it."""
        if self.library != "hub":
            return f"{self.library}:{self.name}"
        name = f"datasets/{self.name}" if self.kind == "dataset" else self.name
        return name if self.revision == "main" else f"{name}@{self.revision}"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def version(self) -> str:
        return self.commit or records.identify(self.files)


@frozen
class Manifest:
    """All that is known of a bundle without reading its other files."""

    entry: Entry
    python: str
    platform: str
    portable: bool  # Nothing in it depends on the platform.
    files: tuple[Member, ...]
    sources: tuple[Source, ...]
    # These three lie inside the working folder.
    import_roots: tuple[str, ...]
    folders: tuple[str, ...]  # Made even if empty, because the code writes into them.
    cwd: str
    requirements: tuple[Pin, ...]
    runtime: Runtime
    indexes: tuple[str, ...]  # Beside the host's own, for versions such as +cu126.
    uses_ray: bool
    arguments: tuple[Argument, ...]
    pickled_names: tuple[str, ...]
    graph: tuple[Edge, ...]
    left_out: tuple[Edge, ...]
    warnings: tuple[Notice, ...]
    notes: tuple[Notice, ...]
    site_roots: tuple[str, ...] = ()  # Searched after site-packages, as an editable install is.
    venv_links: tuple[str, ...] = ()  # Where the project keeps its own venv, which a script uses.
    sure_imports: tuple[SureImport, ...] = ()
    host_programs: tuple[HostProgram, ...] = ()
    globals: tuple[Global, ...] = ()
    data: tuple[DataSet, ...] = ()
    conda: tuple[CondaPin, ...] = ()  # With Python itself. Each comes after those that it needs.
    extensions: tuple[Extension, ...] = ()
    variables: tuple[Variable, ...] = ()
    host_inputs: tuple[HostInput, ...] = ()
    relocations: dict[str, str] = field(default_factory=dict)  # Absolute paths, with their places.
    relocated: tuple[str, ...] = ()  # The places of the files that hold those paths.
    time_order: tuple[str, ...] = ()  # The places of the data, from the oldest to the newest.
    reads_stdin: bool = False  # The command may read its input.
    # The version of the runner inside. 1 added the guard and STDOUT, 2 arrays, 3 models, and 4
    # resuming, following sweeps and `exec --on`.
    runner: int = 0
    script: Optional[JobScript] = None
    installs: bool = False  # The job installs packages, and so gets a venv to itself.
    submitters: tuple[HostProgram, ...] = ()  # What it would queue further jobs with.
    may_submit: bool = False  # Its code or its libraries may queue further jobs.
    globs: tuple[str, ...] = ()  # The patterns that the code lists, as places.
    excluded: tuple[str, ...] = ()  # What `--exclude` names, which a job may lack.
    project: str = "."  # The place of the project's root. Paths that lead out of it push it down.
    is_free_threaded: bool = False  # Its Python has no GIL.
    models: tuple[Model, ...] = ()
    absent_models: tuple[str, ...] = ()  # The code may try these names, which the Hub refuses.
    id: str = ""
    format: int = FUNCTION_FORMAT

    @property
    def code_files(self) -> tuple[Member, ...]:
        return tuple(file for file in self.files if not file.path.startswith("calls/"))

    @property
    def source_hashes(self) -> dict[str, str]:
        """By each source's place."""
        members = {member.path: member.sha256 for member in self.files}
        return {source.place: members[SOURCES + source.path] for source in self.sources}

    @property
    def code_id(self) -> str:
        return records.identify(self.code_files)

    @property
    def environment_id(self) -> str:
        wheels = [file for file in self.files if file.path.startswith(WHEELS)]
        pins = [[pin.line for pin in self.pins(ray)] for ray in (False, True)]
        own = [[pin.name, pin.index] for pin in self.requirements if pin.index]
        conda = [[pin.url, pin.sha256] for pin in self.conda]
        rest = [*own, *conda, *self.runtime.installed_last]
        return records.identify([self.python_name, pins, self.indexes, wheels, *rest])

    @property
    def python_name(self) -> str:
        """As 3.13, or 3.13t for the free-threaded build."""
        return self.python + "t" * self.is_free_threaded

    @property
    def wheels(self) -> dict[str, str]:
        """The members that are wheels, by their distributions' canonical names."""
        paths = (file.path for file in self.files if file.path.startswith(WHEELS))
        return {canonical_name(path[len(WHEELS) :].partition("-")[0]): path for path in paths}

    def pins(self, with_ray: bool) -> list[Pin]:
        extra = self.runtime.always + (self.runtime.ray if with_ray else ())
        # Widening may have added one that Ray needs, and then it is no longer optional.
        by_name = {canonical_name(pin.name): pin for pin in self.requirements + extra}
        return sorted(by_name.values(), key=lambda pin: pin.name.lower())

    def pip_pins(self, with_ray: bool) -> list[Pin]:
        return [pin for pin in self.pins(with_ray) if not pin.from_conda]

    def inputs_of(self, extension: Extension) -> list[tuple[str, str]]:
        """Each one's place and hash."""
        hashes = {file.path: file.sha256 for file in self.files}
        inputs = set(extension.inputs)
        return [(s.place, hashes[SOURCES + s.path]) for s in self.sources if s.place in inputs]

    def unresolved_pins(self, with_ray: bool) -> list[Pin]:
        """Those whose dependencies may be missing from the pins."""
        if not self.runtime.complete:
            return [pin for pin in self.pip_pins(with_ray) if not pin.optional]
        return list(self.runtime.ray) if with_ray and not self.runtime.ray_complete else []

    def sealed(self) -> tuple["Manifest", bytes]:
        """With its id, and as it is stored."""
        blank = records.encode(replace(self, id=""))
        sealed = replace(self, id=records.digest(blank))
        return sealed, blank.replace(_id_field(""), _id_field(sealed.id), 1)

    def is_sealed_in(self, raw: bytes) -> bool:
        """By the stored bytes, so that the id holds when a later version knows more fields."""
        return records.digest(raw.replace(_id_field(self.id), _id_field(""), 1)) == self.id


def _id_field(id: str) -> bytes:
    return b'"id":' + records.encode(id)


def canonical_name(name: str) -> str:
    """A distribution's name as the graph spells it, for code that cannot afford `packaging`."""
    return re.sub(r"[-_.]+", "-", name).lower()


def parse_manifest(data: bytes) -> Manifest:
    return records.decode(Manifest, data, MANIFEST, FORMAT)


def is_inside(path: str) -> bool:
    whole = f"/{path}/"
    return not ("\0" in path or "//" in whole or "/./" in whole or "/../" in whole)


def requirements_text(pins: Iterable[Pin]) -> bytes:
    return "".join(f"{pin.line}\n" for pin in pins if not pin.from_conda).encode()
