"""Serves the laptop's requests over one channel: files and commands, with no SFTP.

The laptop sends this file's text when it connects, so it is no part of a bundle. It stands alone
and runs on Python 3.6, because no module is loaded yet. A message is a line of JSON, followed by
`size` bytes.
"""

import errno
import fcntl
import glob
import hashlib
import itertools
import json
import os
import re
import select
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO, Any, Callable, Dict, Iterator, List, Optional, Set, Tuple

GREETING = b"bundle-agent-1\n"
CHUNK = 1 << 20
F_SETPIPE_SZ = 1031  # `fcntl` has this name only from Python 3.10.
LOOKUP_TRIES = 10
RECEIPT_SECONDS = 30
REMOVED = ".bundle-removed-"
UNANSWERED = -1000  # In place of an exit status.
STAY_VARIABLE = "BUNDLE_STAY"  # Names a file. The job that runs us goes on while that is locked.

Reply = Dict[str, Any]


class Server:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.requests, self.replies = requests, replies
        self.unread = 0
        self.listings: Dict[str, Set[str]] = {}  # Shared by the reads that were sent together.
        self.being_read: Optional[IO[bytes]] = None

    def serve(self) -> None:
        self.replies.write(b"\n" + GREETING)
        self.send(describe_host())
        reply: Reply = {}
        for line in self.requests:
            request = json.loads(line.decode())
            self.unread = request.pop("size")
            # One that follows another is not carried out if that has failed, and fails alike.
            if not (request.pop("follows", False) and "error" in reply):
                try:
                    reply = getattr(self, "do_" + request.pop("do"))(**request)
                except OSError as error:
                    reply = {"error": str(error), "errno": error.errno}
            for _ in self.payload():
                pass
            self.send(reply, reply.pop("data", b""))

    def send(self, message: Reply, data: bytes = b"") -> None:
        self.replies.write(json.dumps(dict(message, size=len(data))).encode() + b"\n" + data)
        self.replies.flush()

    def payload(self) -> Iterator[bytes]:
        if self.unread > CHUNK and sys.platform == "linux":
            with suppress(OSError):  # A larger pipe makes sshd and this script wait less.
                fcntl.fcntl(self.requests, F_SETPIPE_SZ, CHUNK)
        while self.unread:
            chunk = self.requests.read(min(self.unread, CHUNK))
            if not chunk:
                raise EOFError
            self.unread -= len(chunk)
            yield chunk

    def do_resolve(self, paths: List[str]) -> Reply:
        return {"paths": [resolve(path) for path in paths]}

    def do_sizes(self, paths: List[str]) -> Reply:
        return {"sizes": list(map(size_of, paths))}

    def do_put(
        self, path: str, sha256: Optional[str], mode: int, resume: Optional[str], offset: int
    ) -> Reply:
        make_private_folder(os.path.dirname(path))
        partial = f"{path}.{os.urandom(6).hex()}.partial"
        digest = hashlib.sha256()
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                # An earlier part is copied, since its own upload may still be adding to it.
                for chunk in itertools.chain(first_bytes(resume, path, offset), self.payload()):
                    file.write(chunk)
                    digest.update(chunk)
            if sha256 and digest.hexdigest() != sha256:
                raise OSError(f"{path} arrived with another hash; the next try starts afresh")
            try:
                os.replace(partial, path)
            except FileNotFoundError:  # Another client may have resumed this part, and finished.
                if not (sha256 and os.path.exists(path)):
                    raise
        except OSError:  # When the connection is cut instead, the parts stay, to be resumed.
            remove_parts(partial, resume)
            raise
        remove_parts(resume)
        return {}

    def do_append(self, path: str, offset: int) -> Reply:
        """At a stated place, so that sending it again after a cut does no harm."""
        make_private_folder(os.path.dirname(path))
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.writelines(self.payload())
        return {}

    def do_touch(self, paths: List[str]) -> Reply:
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.utime(path)
        return self.do_sizes(paths)

    def do_keep_touching(self, path: str, until: str, pause: float) -> Reply:
        import threading

        def written() -> int:
            return last_use(until) if os.path.exists(until) else 0

        def touch(before: int) -> None:
            with suppress(OSError):
                while os.path.isdir(os.path.dirname(until)) and written() == before:
                    os.utime(path)
                    time.sleep(pause)

        self.do_append(path, 0)
        threading.Thread(target=touch, args=[written()], daemon=True).start()
        return {}

    def do_match(self, folder: str, pattern: str) -> Reply:
        files = []
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
            with suppress(FileNotFoundError):  # It has just gone, or NFS does not show it yet.
                status = os.lstat(path)
                files.append([os.path.relpath(path, folder), status.st_size, status.st_mtime_ns])
        return {"files": files}

    def do_link(self, folder: str, files: Dict[str, str]) -> Reply:
        """Each file appears whole, so that racing here is harmless and repeating it repairs."""
        self.do_touch([folder])  # This keeps a clean-up from taking it meanwhile.
        for name, original in files.items():
            path = os.path.join(folder, name)
            if os.path.exists(path) and os.path.getsize(path) == os.path.getsize(original):
                continue
            make_private_folder(os.path.dirname(path))
            partial = f"{path}.{os.urandom(6).hex()}.partial"
            try:
                os.link(original, partial)
            except OSError:  # Some cluster file systems have no links between folders.
                try:
                    shutil.copyfile(original, partial)
                except OSError:
                    remove_parts(partial)
                    raise
            os.replace(partial, path)
        return {}

    def do_read(
        self, path: str, offset: int, limit: int, is_awaited: bool, is_first: bool = True
    ) -> Reply:
        folder, name = os.path.split(path)
        if is_first:
            self.listings.clear()
        try:
            if not is_awaited:
                # Opening the folder makes NFS forget that the file was not there a moment ago.
                os.close(os.open(folder, os.O_RDONLY))
            elif name not in self.listing(folder):
                return {"found": False}
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(offset if offset >= 0 else max(size + offset, 0))
                return {"found": True, "data": file.read(limit)}
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # The second: it was just replaced.
                raise
            return {"found": is_awaited}

    def listing(self, folder: str) -> Set[str]:
        if folder not in self.listings:
            self.listings[folder] = set()
            with suppress(FileNotFoundError):
                self.listings[folder].update(os.listdir(folder))
        return self.listings[folder]

    def do_linger(self, lines: int, seconds: float, **span: Any) -> Reply:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            data = self.do_read(**span).get("data")
            if data and data.count(b"\n") >= lines:
                break
            time.sleep(seconds / 50)
        return {}

    def do_list(self, folder: str, is_awaited: bool) -> Reply:
        """Plain files, links with their targets, and the paths that NFS has cached as missing.

        Such a path ends in a slash if it may be a folder.
        """
        if is_awaited:  # NFS would remember a folder that is looked up too early as missing.
            self.listings.clear()
            if os.path.basename(folder) not in self.listing(os.path.dirname(folder)):
                return {"files": [], "hidden": []}
            if not os.path.lexists(folder):
                return {"files": [], "hidden": ["./"]}
        files, hidden, prefixes, is_cached = [], [], [""], caches_times(folder)
        for prefix in prefixes:
            found, missed = look_up_entries(os.path.join(folder, prefix), is_cached)
            for name, status, link in found:
                name, mode = prefix + name, status.st_mode
                if stat.S_ISDIR(mode):
                    prefixes.append(name + "/")
                elif link or stat.S_ISREG(mode):
                    files.append((name, status.st_size, status.st_mtime_ns, mode & 0o100 > 0, link))
            hidden += [prefix + name for name in missed]
        return {"files": sorted(files), "hidden": sorted(hidden)}

    def do_read_pieces(self, paths: List[str], lengths: List[int], offset: Optional[int]) -> Reply:
        """Gives each piece's length, its file's size and time after the read, and any error."""
        contents = []
        pieces: List[Tuple[int, int, int, Optional[int]]] = []
        for index, path in enumerate(paths):
            try:
                if offset is None:
                    file = os.open(path, os.O_RDONLY)  # A file object would double the time.
                    try:
                        data, status = os.pread(file, lengths[index], 0), os.fstat(file)
                    finally:
                        os.close(file)
                else:
                    data, status = self.read_on(path, offset, lengths[index])
            except OSError as error:
                pieces.append((0, 0, 0, error.errno))
            else:
                contents.append(data)
                pieces.append((len(data), status.st_size, status.st_mtime_ns, None))
        return {"pieces": pieces, "data": b"".join(contents)}

    def read_on(self, path: str, offset: int, length: int) -> Tuple[bytes, os.stat_result]:
        """The file stays open between its pieces, so a job that replaces it does no harm."""
        if not (offset and self.being_read and self.being_read.name == path):
            self.being_read = open(path, "rb", 0)  # noqa: SIM115
        data = os.pread(self.being_read.fileno(), length, offset)
        with suppress(OSError):  # Opening it makes NFS ask for its size and time afresh.
            os.close(os.open(path, os.O_RDONLY))
        status = os.fstat(self.being_read.fileno())
        if offset + len(data) >= status.st_size:
            self.being_read = None
        return data, status

    def do_hash_texts(self, paths: List[str]) -> Reply:
        return {"hashes": list(map(hash_text, paths))}

    def do_remove(self, path: str) -> Reply:
        remove(path)
        return {}

    def do_remove_unused(self, paths: List[str], since: int) -> Reply:
        for folder in set(map(os.path.dirname, paths)):
            for left in glob.glob(os.path.join(glob.escape(folder), REMOVED + "[0-9a-f]" * 12)):
                with suppress(FileNotFoundError):  # An earlier clean-up was killed.
                    if os.lstat(left).st_ctime < since / 1e9 - 3600:
                        remove(left)
        return {"removed": [remove_if_unused(path, since) for path in paths]}

    def do_call(self, script: str, function: str, folder: str, arguments: Reply) -> Reply:
        names: Dict[str, Any] = {"__name__": "script"}
        exec(script, names)
        return {"answer": names[function](folder, b"".join(self.payload()), **arguments)}

    def do_call_detached(self, script: str, function: str, arguments: Reply) -> Reply:
        """The function gets this server. It goes on after the connection has ended."""
        child = os.fork()
        if child:
            os.waitpid(child, 0)
            return {}
        try:
            os.setsid()
            for descriptor in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            with suppress(KeyError, OSError):
                fcntl.flock(os.open(os.environ[STAY_VARIABLE], os.O_RDONLY), fcntl.LOCK_SH)
            if not os.fork():
                os.nice(19)
                names: Dict[str, Any] = {"__name__": "script"}
                exec(script, names)
                names[function](self, **arguments)
        finally:
            os._exit(0)

    def do_run(
        self,
        argv: List[str],
        cwd: Optional[str],
        unset: Optional[str],
        receipt: Optional[str],
        seconds: Optional[float],
    ) -> Reply:
        if receipt:
            status, output = run_once(argv, cwd, unset, receipt)
            self.send({"more": True}, output.encode())
            return {"status": status}
        status = run(argv, cwd, unset, lambda line: self.send({"more": True}, line), seconds)
        return {"status": status}


def run(
    argv: List[str],
    cwd: Optional[str],
    unset: Optional[str],
    hear: Callable[[bytes], None],
    seconds: Optional[float] = None,
) -> int:
    if not shutil.which(argv[0]):
        hear(f"{argv[0]}: command not found".encode())
        return 127
    process = subprocess.Popen(
        argv,
        cwd=cwd,
        env={k: v for k, v in os.environ.items() if not (unset and re.fullmatch(unset, k))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=seconds is not None,  # So that its own children can be ended with it.
    )
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    output, rest = process.stdout.fileno() if process.stdout else -1, b""
    while True:
        # A daemon that the command started may keep the pipe open for ever.
        has_ended = process.poll() is not None
        if not has_ended and time.monotonic() > deadline:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            hear(f"{argv[0]} did not answer within {seconds:.0f} s".encode())
            return UNANSWERED
        if select.select([output], [], [], 0 if has_ended else 0.2)[0]:
            chunk = os.read(output, CHUNK)
            if not chunk:
                break
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                hear(line + b"\n")
        elif has_ended:
            break
    hear(rest)
    return process.wait()


def run_once(
    argv: List[str], cwd: Optional[str], unset: Optional[str], receipt: str
) -> Tuple[int, str]:
    """Runs a command once. A repeat, as after a lost connection, gets the stored reply."""
    make_private_folder(os.path.dirname(receipt))
    try:
        os.mkdir(receipt + ".claim")
    except FileExistsError:
        deadline = time.monotonic() + RECEIPT_SECONDS
        while not os.path.exists(receipt) and time.monotonic() < deadline:
            time.sleep(0.2)
    else:
        said: List[bytes] = []
        status = run(argv, cwd, unset, said.append)
        answer = {"format": 1, "status": status, "output": b"".join(said).decode(errors="replace")}
        with suppress(OSError):  # On a full disk, the job has been queued all the same.
            with open(receipt + ".partial", "w") as file:
                json.dump(answer, file)
            os.replace(receipt + ".partial", receipt)
        return status, str(answer["output"])
    if not os.path.exists(receipt):
        return UNANSWERED, "the command was begun, and its answer was never written down"
    with open(receipt) as file:
        stored = json.load(file)
    return stored["status"], stored["output"]


def resolve(path: str) -> str:
    """A part that is just a variable, as in /scratch/$USER, is expanded. Any other `$` is text."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        variable = re.fullmatch(r"\$\{?([A-Z_][A-Z0-9_]*)\}?", part)
        if variable and variable.group(1) not in os.environ:
            raise OSError(f"{path} names {part}, which a login shell does not set")
        parts[index] = os.environ[variable.group(1)] if variable else part
    expanded = os.path.expanduser("/".join(parts))
    return os.path.normpath(os.path.join(os.path.expanduser("~"), expanded))


def first_bytes(part: Optional[str], whole: str, count: int) -> Iterator[bytes]:
    """Another client may have been writing the part, and have finished since it was seen."""
    if part:
        try:
            descriptor = os.open(part, os.O_RDONLY)
        except FileNotFoundError:
            descriptor = os.open(whole, os.O_RDONLY)
        with open(descriptor, "rb") as file:
            for start in range(0, count, CHUNK):
                yield file.read(min(CHUNK, count - start))


def look_up_entries(
    folder: str, is_cached: bool
) -> Tuple[List[Tuple[str, os.stat_result, Optional[str]]], List[str]]:
    """Each entry's name, status and link target, and the names that are listed but never found.

    A file that a job keeps removing and making again can be missed too, but not at every try.
    """
    found: List[Tuple[str, os.stat_result, Optional[str]]] = []
    missed: Dict[str, bool] = {}  # The value says whether the name is listed as a plain file.
    for _ in range(LOOKUP_TRIES):
        entries = []
        with suppress(OSError):
            entries = [each for each in os.scandir(folder) if not missed or each.name in missed]
        missed = {}
        for entry in entries:
            try:
                if is_cached and entry.is_file(follow_symlinks=False):
                    with suppress(OSError):  # Opening a file refreshes its cached attributes.
                        os.close(os.open(entry.path, os.O_RDONLY | os.O_NONBLOCK))
                status = os.lstat(entry.path)  # The entry may remember an earlier answer.
                link = os.readlink(entry.path) if entry.is_symlink() else None
            except FileNotFoundError:
                missed[entry.name] = entry.is_file(follow_symlinks=False)
            else:
                found.append((entry.name, status, link))
        if not missed:
            break
    return found, [name if is_file else name + "/" for name, is_file in missed.items()]


def caches_times(folder: str) -> bool:
    """Whether its file system may show a file as it was a while ago, as NFS does for a minute."""
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        device = os.stat(folder).st_dev
        line = rb"(?m)^\S+ \S+ %d:%d .* - (nfs|fuse|cifs|smb|beegfs)"
        return bool(re.search(line % (os.major(device), os.minor(device)), mounts.read()))
    return False


def size_of(path: str) -> Optional[int]:
    with suppress(OSError):
        return os.path.getsize(path)
    return None


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        try:
            shutil.rmtree(path)
        except PermissionError:  # A data set's folders are read-only.
            for folder, _, _ in os.walk(path):
                os.chmod(folder, 0o700)
            shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def remove_if_unused(path: str, since: int) -> bool:
    """A ship touches what it uses before it relies on it.

    So a touch before the rename is seen after it, and a later one finds nothing there to rely on.
    """
    aside = os.path.join(os.path.dirname(path), REMOVED + os.urandom(6).hex())
    try:
        if last_use(path) >= since:
            return False
        os.rename(path, aside)
    except FileNotFoundError:  # Another clean-up has taken it.
        return False
    is_unused = last_use(aside) < since
    if not is_unused:
        put_back(aside, path)
    remove(aside)
    return is_unused


def last_use(path: str) -> int:
    """The latest time of the path, or of anything directly in it."""
    entries = list(os.scandir(path)) if os.path.isdir(path) else []
    times = [entry.stat(follow_symlinks=False).st_mtime_ns for entry in entries]
    return max([os.lstat(path).st_mtime_ns, *times])


def put_back(aside: str, path: str) -> None:
    try:
        os.rename(aside, path)
    except OSError:  # A ship has begun to make the folder again.
        for name in os.listdir(aside):
            put_back(os.path.join(aside, name), os.path.join(path, name))


def hash_text(path: str) -> Optional[Tuple[int, int, str]]:
    """The size, time and hash of a text file as it is now, though it may go on growing."""
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        for start in range(0, status.st_size, CHUNK):
            chunk = file.read(min(CHUNK, status.st_size - start))
            if b"\0" in chunk:
                return None
            digest.update(chunk)
        if status.st_size:  # An empty file may be about to be written anew.
            return status.st_size, status.st_mtime_ns, digest.hexdigest()
    return None


def remove_parts(*parts: Optional[str]) -> None:
    for part in filter(None, parts):
        with suppress(FileNotFoundError):
            os.unlink(part)


def make_private_folder(path: str) -> None:
    if not os.path.isdir(path):
        make_private_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def libc() -> str:
    """As "glibc 2.36". It is empty for any other."""
    with suppress(ValueError, OSError):
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    return ""


def describe_host() -> Reply:
    return {
        "system": sys.platform,
        "machine": os.uname().machine,
        "python": sys.executable,
        "libc": libc(),
    }


if __name__ == "__main__":
    try:
        Server(sys.stdin.buffer, sys.stdout.buffer).serve()
    except (EOFError, BrokenPipeError):
        os._exit(0)  # The laptop has gone.
