"""Reads the numbers that a job has written to JSON, JSON Lines, CSV or TensorBoard files.

The agent is sent this text, so it keeps to Python 3.6, and repeats the names in
`formats/rundir.py`. A search also imports it, inside the job.
"""

import csv
import functools
import hashlib
import json
import math
import os
import re
import struct
from contextlib import suppress
from typing import IO, Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Tuple

INPUTS, WORK, POINT, RESUMED = "inputs.json", "work", "point.json", [-1, -1]
BACKUP, BACKUP_RECORD, _ORIGINALS = ".backup", ".backup.json", ".originals"
NOT_OUTPUTS = (WORK, "home", "trials", "job.log", INPUTS, POINT, "config.json", "result.json")

MOST_TEXT_BYTES = 100_000_000
MOST_FILES = 1000
_MOST_NAMES = 2000
_LARGEST_SCALAR_EVENT = 1 << 16  # A larger one holds an image or a graph, and is not read.

# The names of a column that counts a run's progress, with the finest first.
_STEPS = (
    *("global_step", "step", "_step", "steps", "iteration", "iter", "total_timesteps"),
    *("timesteps", "update", "epoch", "epochs", "episode"),
)
# The names of columns that tell rows apart. Those in `_NUMBERED_LABELS` may hold numbers.
_NUMBERED_LABELS = (
    "fold",
    "seed",
    "class",
    "split",
    "rank",
    "trial",
    "repeat",
    "run",
    "task",
    "label",
)
_LABELS = (
    *(*_NUMBERED_LABELS, "", "phase", "stage", "mode", "set", "subset", "dataset", "model"),
    *("method", "name", "metric", "tag", "category", "layer", "agent", "env"),
)
_NO_VALUE = ("", "-", "na", "n/a", "none", "null")
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_WRAPPED_NUMBER = re.compile(
    r"(?:(?:tensor|np\.float\d+|array)\(|(?=\[[^,]*$))\[?([^],()]+)[],)].*"
)
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}([,\s]\d{3})+(\.\d+)?")
_ASSIGNED_VALUE = re.compile(r"\s*([^\W\d][^=:,;\t]*?)\s*[=:]([^,;]*)")  # As `accuracy: 0.9`.
_NAMED_VALUE = re.compile(r"\s*([^\W\d][^,;\t]*?)\s*[,;\t ]\s*([^\s,;]+)\s*")
_SPACE = re.compile(r"\s*")
# For each of TensorFlow's types of numbers: its field in a tensor, and how it is packed.
_TENSOR_TYPES = {1: (5, "<f"), 2: (6, "<d"), 3: (7, "<i"), 9: (10, "<q")}

Row = Dict[str, Any]


class Unreadable(Exception):
    """Its text completes a sentence that starts with the file's name."""


class Series(NamedTuple):
    """What one file holds of one metric."""

    name: str
    points: List[Tuple[float, Any]]  # Each step with its value.
    axis: str = ""  # What the steps count. With none, it is not drawn.
    doubt: str = ""  # It completes a sentence that starts with the file's name.


class _File(NamedTuple):
    modified: int
    name: str  # As `bundle pull` gives it.
    path: str
    is_resumed: bool  # An earlier job has written it.
    sent: Optional[Tuple[int, str]]  # Its size and the start of its hash, if it was in the bundle.


def read_runs(folder: str, payload: bytes, runs: Row, most_points: int) -> Row:
    """`runs` has, by each run's path in `folder`, its patterns and whether it has succeeded."""
    return {
        name: read_run(os.path.join(folder, name), patterns, is_whole, most_points)
        for name, (patterns, is_whole) in runs.items()
    }


def read_run(home: str, patterns: List[str], is_whole: bool, most_points: Optional[int]) -> Row:
    """Unless `is_whole`, a last line with no end may be half written, and is not read."""
    files, problems = sorted(_matching_files(home, patterns)), []
    if len(files) > MOST_FILES:
        files, problems = [], [f"over {MOST_FILES:,} files match, which is the limit"]
    by_name: Dict[str, List[Tuple[_File, Series]]] = {}
    for file in files:
        try:
            for series in _read_file(file, is_whole):
                problems += [f"{file.name} {series.doubt}"] if series.doubt else []
                if series.points:
                    by_name.setdefault(series.name, []).append((file, series))
        except Unreadable as error:
            problems.append(f"{file.name} {error}")
        except (OSError, ValueError, RecursionError) as error:
            problems.append(f"{file.name} cannot be read: {getattr(error, 'strerror', error)}")
    found = [series for group in by_name.values() for series in _told_apart(_joined(group))]
    curves = [each for each in found if each.axis and each.points[1:] and most_points != 0]
    return {
        "values": {each.name: each.points[-1][1] for each in found},
        "curves": {each.name: [each.axis, _thinned(each.points, most_points)] for each in curves},
        "problems": problems,
        "has_files": bool(files),
    }


def _matching_files(home: str, patterns: List[str]) -> Iterator[_File]:
    """Only outputs count, so a file that travelled with the job never passes for its result."""
    top = _backup_of(home) or home
    # Only a point's backup has these two records.
    records = top if os.path.exists(os.path.join(top, POINT)) else home
    try:
        with open(os.path.join(records, INPUTS), encoding="utf-8") as stream:
            inputs = json.load(stream)
    except FileNotFoundError:  # It has not begun.
        return
    laid_out, hashes = inputs["files"], inputs.get("hashes", {})
    matches, found = matcher(patterns), list(_files_below(os.path.join(top, WORK), ()))
    if os.path.exists(os.path.join(records, POINT)):
        found += _files_below(top, (*NOT_OUTPUTS, BACKUP, BACKUP_RECORD, _ORIGINALS))
    for name, path in found:
        if matches(name):
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                is_input = laid_out.get(name) == [status.st_size, status.st_mtime_ns]
                if not is_input and os.path.isfile(path):
                    is_resumed = laid_out.get(name) == RESUMED
                    sent = (laid_out[name][0], hashes[name]) if name in hashes else None
                    yield _File(status.st_mtime_ns, name, path, is_resumed, sent)


def _backup_of(home: str) -> Optional[str]:
    """While there is one, a later job may have changed the run's own files."""
    task = re.sub(r"/more/\d+$", "", home)
    record, inputs = os.path.join(task, BACKUP_RECORD), os.path.join(task, INPUTS)
    with suppress(FileNotFoundError):
        made = os.stat(record).st_mtime_ns
        if not os.path.exists(inputs) or made >= os.stat(inputs).st_mtime_ns:
            return os.path.join(task, BACKUP) + home[len(task) :]
    return None


def matcher(patterns: List[str]) -> Callable[[str], bool]:
    """A pattern matches at any depth. Of a folder, it takes the kinds of files that can be read."""
    either = "|".join(map(_as_regex, patterns))
    is_named, is_inside = (re.compile(f"/(?:{either}){end}").search for end in ("$", "/"))

    def matches(name: str) -> bool:
        has_known_kind = name.lower().endswith(_SUFFIXES) or _is_tensorboard(name)
        return bool(is_named(f"/{name}") or (has_known_kind and is_inside(f"/{name}")))

    return matches


def _as_regex(pattern: str) -> str:
    parts = re.split(r"(\*\*/?|\*|\?|\[[^\]\\]+\])", re.sub(r"^(\.?/)+|/+$", "", pattern))
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    return "".join(
        wildcards.get(part, part.replace("[!", "[^")) if number % 2 else re.escape(part)
        for number, part in enumerate(parts)
    )


def _files_below(top: str, skipped: Iterable[str]) -> Iterator[Tuple[str, str]]:
    for folder, subfolders, names in os.walk(top):
        if folder == top:
            subfolders[:], names[:] = (set(each) - set(skipped) for each in (subfolders, names))
        for path in (os.path.join(folder, name) for name in names):
            yield path[len(top) + 1 :], path


def _is_tensorboard(path: str) -> bool:
    return "tfevents" in os.path.basename(path)


def _joined(group: List[Tuple[_File, Series]]) -> List[Tuple[_File, Series]]:
    """A run that starts again goes on in a new file, such as `version_1/metrics.csv`."""
    joined: List[Tuple[_File, Series]] = []
    for file, series in group:
        same = [n for n, earlier in enumerate(joined) if _continues(file, series, *earlier)]
        if same:
            series = series._replace(
                points=_in_order(joined.pop(same[-1])[1].points + series.points)
            )
        joined.append((file, series))
    return joined


def _continues(file: _File, series: Series, earlier_file: _File, earlier: Series) -> bool:
    names = [file.name, earlier_file.name]
    if all(map(_is_tensorboard, names)):
        names = [os.path.dirname(name) for name in names]
    is_alike = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    if names[0] == names[1] or len({re.sub(r"checkpoint[-_]\d+/", "/", n) for n in names}) == 1:
        return True
    if not is_alike or len({tuple(re.findall(r"(?:fold|seed|rank)\D?\d+", n)) for n in names}) > 1:
        return False
    strides = [
        b[0] - a[0] for each in (earlier, series) for a, b in zip(each.points, each.points[1:2])
    ]
    # A run from the start logs first within about one stride, and one that goes on does so later.
    is_later = bool(earlier.points[1:]) and (
        earlier.points[0][0] <= 1.5 * strides[0] and series.points[0][0] > 1.5 * strides[-1]
    )
    return is_later or (earlier_file.is_resumed and not file.is_resumed)


def _told_apart(group: List[Tuple[_File, Series]]) -> List[Series]:
    """Where files disagree on a name, each gets the parts of its path that the others lack."""
    if len({repr(series.points[-1][1]) for _, series in group}) == 1:
        return [max((series for _, series in group), key=lambda series: len(series.points))]
    paths = [
        file.name.split("/")[: -1 if _is_tensorboard(file.name) else None] for file, _ in group
    ]
    shared = set(paths[0]).intersection(*paths)
    labels = ["/".join(part for part in path if part not in shared) for path in paths]
    short = [re.sub(r"\.[a-z]+$", "", label) for label in labels]
    for candidates in (short, labels, [file.name for file, _ in group]):
        if len(set(candidates)) == len(group):
            break
    return [
        series._replace(name=f"{label}.{series.name}" if label else series.name)
        for label, (_, series) in zip(candidates, group)
    ]


def _in_order(points: Iterable[Tuple[float, Any]]) -> List[Tuple[float, Any]]:
    """A run that goes back to a checkpoint replaces what it had logged after that."""
    kept: List[Tuple[float, Any]] = []
    for point in points:
        while kept and kept[-1][0] >= point[0]:
            kept.pop()
        kept.append(point)
    return kept


def _thinned(points: List[Tuple[float, Any]], most: Optional[int]) -> List[Tuple[float, Any]]:
    if most is None or len(points) <= most:
        return points
    return [points[number * (len(points) - 1) // (most - 1)] for number in range(most)]


def _read_file(file: _File, is_whole: bool) -> List[Series]:
    with open(file.path, "rb") as stream:
        if _is_tensorboard(file.path):
            return _read_tensorboard(stream)
        if os.fstat(stream.fileno()).st_size > MOST_TEXT_BYTES:
            raise Unreadable(f"is over the limit of {MOST_TEXT_BYTES // 10**6} MB")
        data = stream.read()
    found, (size, digest) = _read_text(file.path, data, is_whole), file.sent or (0, "")
    if 0 < size < len(data) and hashlib.sha256(data[:size]).hexdigest().startswith(digest):
        with suppress(Unreadable):  # The job has appended, so only what it has added to counts.
            sent = set(map(repr, _read_text(file.path, data[:size], True)))
            found = [each for each in found if repr(each) not in sent]
    return found


def _read_text(path: str, data: bytes, is_whole: bool) -> List[Series]:
    text = data.decode("utf-8-sig", "replace")
    if "\0" in text:
        raise Unreadable("is not UTF-8 text: it is binary, or UTF-16")
    if path.lower().endswith(_SUFFIXES[:3]) or text.lstrip().startswith(("{", "[")):
        stem = os.path.splitext(os.path.basename(path))[0]
        found = list(_series_of_value(_parse_json(text, is_whole), "", stem))
    else:
        found = _series_of_rows(_parse_table(text, is_whole), "")
    if len(found) > _MOST_NAMES:
        raise Unreadable(f"has over {_MOST_NAMES:,} metrics, which is the limit")
    if is_whole and not found:
        raise Unreadable("holds no number" if text.strip() else "is empty")
    return found


def _parse_json(text: str, is_whole: bool) -> Any:
    """One document, or the list of several that follow each other."""
    documents: List[Any] = []
    decoder, position = json.JSONDecoder(), 0
    while True:
        position = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        if position == len(text):
            return documents[0] if len(documents) == 1 else documents
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            if is_whole or "\n" in text[error.pos :].rstrip():
                raise Unreadable(f"is not JSON in line {error.lineno}: {error.msg}") from None
            position = len(text)
        else:
            documents.append(document)


def _parse_table(text: str, is_whole: bool) -> List[Row]:
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)
    if lines and not (is_whole or lines[-1].endswith(("\n", "\r"))):
        lines.pop()
    numbered = [(n, line) for n, line in enumerate(lines, 1) if line.strip()]
    body = [(n, line) for n, line in numbered if not line.startswith(("#", "sep="))]
    if not body:
        return []
    for form in (_ASSIGNED_VALUE, _NAMED_VALUE):
        pairs = [form.fullmatch(line) for _, line in body] if form.fullmatch(body[0][1]) else []
        cells = [(pair.group(1), _cell(pair.group(2))) for pair in pairs if pair]
        if len(cells) == len(body) and (form is _ASSIGNED_VALUE or _is_number(cells[0][1])):
            return [{name: value} for name, value in cells]
    delimiter = next((each for each in "\t;," if each in body[0][1]), " ")
    has_commas = delimiter == ";" and bool(re.search(r"\d,\d", text))
    comments = [(n, line.lstrip("# ")) for n, line in numbered if n < body[0][0]]
    if all(_is_number(_cell(each, has_commas)) for each in body[0][1].strip().split(delimiter)):
        if not comments:
            raise Unreadable("has no first line with the columns' names")
        body.insert(0, comments[-1])  # As `numpy.savetxt` writes its header.
    texts = (line.strip() if delimiter == " " else line for _, line in body)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        header = [name.strip() for name in next(reader)]
        twice = [name for name in header if name and header.count(name) > 1]
        if twice:
            raise csv.Error(f"two columns are named {twice[0]}")
        for line in reader:
            if any(cell.strip() for cell in line[len(header) :]):
                raise csv.Error(f"it has {len(line)} cells, and the header {len(header)}")
            if [cell.strip() for cell in line] != header:  # A run that goes on may repeat it.
                named = list(zip(header, line))
                if any(cell.strip() and not name for name, cell in named[1:]):
                    raise csv.Error("a cell lies under no name, so the first line is no header")
                rows.append({name: _cell(cell, has_commas) for name, cell in named[::-1]})
    except csv.Error as error:
        raise Unreadable(f"is no table in line {body[reader.line_num - 1][0]}: {error}") from None
    # The first column may have no name. That is pandas' index, which counts only if it has text.
    has_labels = any(isinstance(row.get(""), str) for row in rows)
    names = [name for name in header if name or has_labels]
    return [{name: row.get(name) for name in names} for row in rows]


def _cell(text: str, has_decimal_commas: bool = False) -> Any:
    """A number if it spells one."""
    text = text.strip()
    if text.lower() in _NO_VALUE:
        return None
    wrapped = _WRAPPED_NUMBER.fullmatch(text)
    plain = text.translate(str.maketrans(",.", ".,")) if has_decimal_commas else text
    if _GROUPED_NUMBER.fullmatch(plain):
        plain = re.sub(r"[,\s]", "", plain)
    plain = (
        wrapped.group(1) if wrapped else plain.replace(",", ".") if has_decimal_commas else plain
    )
    for kind in (int, float) if "_" not in text else ():
        with suppress(ValueError):
            return kind(plain[:-1] if plain.endswith("%") else plain)
    return text


def _is_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() < 1000)


def _series_of_value(value: Any, name: str, stem: str) -> Iterator[Series]:
    """`name` is the dotted key that leads to the value. Without one, the file's `stem` counts."""
    value, prefix = _cell(value) if isinstance(value, str) else value, f"{name}." if name else ""
    if _is_number(value):
        yield Series(name or stem, [(0, value)])
    elif isinstance(value, dict) and _is_split_frame(value):
        rows = [dict(_flat(dict(zip(map(str, value["columns"]), c)), "")) for c in value["data"]]
        for row, label in zip(rows, value.get("index", ())):
            row.update({"": label} if isinstance(label, str) else {})
        yield from _series_of_rows(rows, prefix)
    elif isinstance(value, dict):
        steps = next((v for k, v in value.items() if k.lower() in _STEPS and type(v) is list), None)
        columns = {
            k: v for k, v in value.items() if steps and type(v) is list and len(v) == len(steps)
        }
        rows = [dict(_flat(dict(zip(columns, cells)), "")) for cells in zip(*columns.values())]
        yield from _series_of_rows(rows, prefix)
        for key in (key for key in value if key not in columns):
            yield from _series_of_value(value[key], prefix + key, stem)
    elif isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        yield from _series_of_rows([dict(_flat(each, "")) for each in value], prefix)
    elif isinstance(value, list) and value and all(map(_is_number, value)):
        # It may as well have a number for each class or fold, so the name says which one is shown.
        yield Series(f"{name or stem}.last", list(enumerate(value)), "index")


def _is_split_frame(table: Row) -> bool:
    """As pandas writes it with `orient="split"`."""
    lists = (table.get("columns"), table.get("data"), table.get("index", []))
    return all(type(each) is list for each in lists) and all(type(e) is list for e in table["data"])


def _flat(table: Row, prefix: str) -> Iterator[Tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _cell(value) if isinstance(value, str) else value


def _series_of_rows(rows: List[Row], prefix: str) -> List[Series]:
    axis, columns = _axis_of(rows), _columns_of(rows)
    steps = [row[axis] for row in rows if _is_number(row.get(axis))]
    labels = _label_columns(columns, are_steps_unique=0 < len(set(steps)) == len(steps))
    metrics = [key for key in columns if key not in labels and any(map(_is_number, columns[key]))]
    is_bare = len([key for key in metrics if key.lower() not in _STEPS]) == 1
    diverged = {} if labels else {key: _first_diverged_row(rows, key) for key in metrics}
    points: Dict[str, List[Tuple[float, Any]]] = {}
    step, known = 0, set(metrics)
    for number, row in enumerate(rows):
        step = row[axis] if _is_number(row.get(axis)) else step
        label = [_label(name, row[name]) for name in labels if row.get(name) is not None]
        for key in (key for key in row if key in known):
            # One empty row may also be a last evaluation, so that metric is left out.
            first = diverged.get(key, len(rows))
            value = math.nan if number >= first < len(rows) - 1 else row[key]
            if _is_number(value) or isinstance(value, str):
                is_label_alone = label and (key == "value" or (key == "0" and is_bare))
                parts = (
                    [key] if key.lower() in _STEPS else label if is_label_alone else [*label, key]
                )
                own = points.setdefault(".".join(parts), [])
                own.append((step if steps else len(own), value))
    found = [_series_of(name, own, axis) for name, own in points.items()]
    unsure = {key for key, first in diverged.items() if first == len(rows) - 1}
    found = [
        Series(each.name, [], doubt=f"has no {each.name} in its last row, which may stand for NaN")
        if each.name in unsure
        else each
        for each in found
    ]
    return [each._replace(name=prefix + each.name) for each in found if each.points or each.doubt]


def _columns_of(rows: List[Row]) -> Dict[str, List[Any]]:
    """The numbers and texts of each."""
    columns: Dict[str, List[Any]] = {}
    for row in rows:
        for key, value in row.items():
            if _is_number(value) or isinstance(value, str):
                columns.setdefault(key, []).append(value)
    return columns


def _series_of(name: str, points: List[Tuple[float, Any]], axis: str) -> Series:
    """Text in the first row is a second header, and in the last it would hide the result."""
    numbers = [point for point in points if _is_number(point[1])]
    if name.lower() in _STEPS:
        return Series(name, _in_order(numbers))
    if 2 * len(numbers) < len(points):
        return Series(name, [])
    for text in (value for _, value in (points[0], points[-1]) if isinstance(value, str)):
        return Series(name, [], doubt=f"has {text[:40]!r} among the numbers of {name}")
    return Series(name, _in_order(numbers), axis or "row")


def _first_diverged_row(rows: List[Row], key: str) -> int:
    """pandas writes NaN as an empty cell or null, which other loggers write for "not logged".

    So it counts as NaN only in a column that was filled in every row, and then in none.
    """
    count = next((n for n, row in enumerate(rows) if not _is_number(row.get(key))), len(rows))
    if not 1 < count < len(rows) or any(row.get(key, "") is not None for row in rows[count:]):
        return len(rows)
    later = _columns_of(rows[count:])
    return count if later and later.keys() <= _columns_of(rows[:count]).keys() else len(rows)


def _axis_of(rows: List[Row]) -> str:
    """The column of steps that goes back least often, since some start again in each epoch."""

    def rank(name: str) -> Tuple[int, int]:
        steps = [row[name] for row in rows if _is_number(row.get(name))]
        restarts = sum(after <= steps[0] < before for before, after in zip(steps, steps[1:]))
        return restarts, _STEPS.index(last_word(name))

    def last_word(name: str) -> str:
        return re.split(r"[/.]", name.lower())[-1]

    names = sorted({key for row in rows for key in row if _is_number(row[key])})
    return min((name for name in names if last_word(name) in _STEPS), key=rank, default="")


def _label_columns(columns: Dict[str, List[Any]], are_steps_unique: bool) -> List[str]:
    """The columns that say what a row is about, such as `split` or `class`."""

    def is_label(key: str, cells: List[Any]) -> bool:
        texts = [cell for cell in cells if isinstance(cell, str)]
        if key.lower() in (_LABELS if texts else () if are_steps_unique else _NUMBERED_LABELS):
            return not any(type(cell) is float for cell in cells)
        is_time = any(re.search(r"\d:\d\d", text) for text in texts)
        return len(texts) == len(cells) and not (are_steps_unique or is_time)

    return [key for key, cells in columns.items() if len(set(cells)) > 1 and is_label(key, cells)]


def _label(column: str, value: object) -> str:
    return f"{column}_{value}" if column and _is_number(value) else str(value)


def _read_tensorboard(stream: IO[bytes]) -> List[Series]:
    """Each record is a length, its checksum, an `Event` of protocol buffers and a checksum."""
    points: Dict[str, List[Tuple[float, Any]]] = {}
    while True:
        start, head = stream.tell(), stream.read(12)
        if len(head) < 12:
            break
        size, checksum = struct.unpack("<QI", head)
        try:
            if checksum != _masked_crc32c(head[:8]):
                raise ValueError
            if size > _LARGEST_SCALAR_EVENT:
                stream.seek(size + 4, os.SEEK_CUR)
                continue
            record = stream.read(size + 4)
            if len(record) < size + 4:  # It is still being written.
                break
            for tag, step, value in _scalars_in(record[:-4]):
                points.setdefault(tag, []).append((step, value))
        except (ValueError, IndexError, TypeError, AttributeError, struct.error):
            raise Unreadable(f"is damaged at byte {start:,}") from None
    return [Series(tag, _in_order(own), "step") for tag, own in points.items()]


def _scalars_in(data: bytes) -> Iterator[Tuple[str, int, Any]]:
    event = dict(_fields(data))
    step = _signed(event.get(2, 0))
    for _, encoded in _fields(event.get(5, b"")):
        value = dict(_fields(encoded))
        tag, tensor = value.get(1, b"").decode("utf-8", "replace"), dict(_fields(value.get(8, b"")))
        if 2 in value:
            yield tag, step, _unpacked("<f", value[2])
        elif tensor.get(1) in _TENSOR_TYPES and not (tensor.get(2) or tag.startswith("_hparams_")):
            field, layout = _TENSOR_TYPES[tensor[1]]
            if 4 not in tensor and layout in ("<i", "<q"):
                yield tag, step, _signed(_varint(tensor.get(field, b"\0"), 0)[0])
            else:
                yield tag, step, _unpacked(layout, tensor.get(4) or tensor.get(field, bytes(8)))


def _unpacked(layout: str, data: bytes) -> Any:
    (number,) = struct.unpack_from(layout, data)
    return float(f"{number:.7g}") if layout == "<f" else number  # 0.1, and not 0.10000000149.


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number


def _fields(data: bytes) -> Iterator[Tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        size = {1: 8, 5: 4}.get(key & 7)
        if size is None:
            size, position = _varint(data, position)
        if key & 7 == 0:
            yield key >> 3, size
        else:
            yield key >> 3, data[position : position + size]
            position += size


def _varint(data: bytes, position: int) -> Tuple[int, int]:
    number = shift = 0
    while True:
        number |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if data[position - 1] < 0x80:
            return number, position


@functools.lru_cache(maxsize=None)
def _masked_crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
