"""Runs `bundle` in a fork of a process that has imported it, which saves half a second each time.

Run as a script, this file is that process. Its input is a socket, which brings the requests.
"""

import atexit
import gc
import importlib
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback

# These import other launchers, or belong to processes of their own.
_NOT_IMPORTED = ("bundler.__main__", "bundler.compat", "bundler.sweeps.hydra", "bundler.trace.rec")
_AT_START = dict(os.environ)
_SERVERS = {}


def can_fork(prefix, variables):
    """`prefix` is the command that `bundle` would be started by."""

    def read_at_start(given):
        return {k: v for k, v in given.items() if k.startswith(("PYTHON", "LC_", "LANG", "TZ"))}

    is_plain = not prefix or prefix[-2:] == ["on", "laptop"]
    return is_plain and read_at_start(variables) == read_at_start(_AT_START)


def run_forked(prefix, argv, cwd, variables, timeout):
    """As `subprocess.run`, with no input and with the output captured as text."""
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
        with theirs:
            descriptors = [each.fileno() for each in (theirs, stdout, stderr)]
            socket.send_fds(_server_for(tuple(prefix)), [b"\0"], descriptors)
        ours.sendall(pickle.dumps((timeout, argv, cwd, variables)))
        if (status := ours.recv(16)) == b"timeout":
            raise subprocess.TimeoutExpired(argv, timeout)
        for output in (stdout, stderr):
            output.seek(0)
        return subprocess.CompletedProcess(argv, int(status), stdout.read(), stderr.read())


def forget_servers():
    """Makes the next command start a new fork server, after a test has killed one."""
    _SERVERS.clear()


def _server_for(prefix):
    process, requests = _SERVERS.get(prefix, (None, None))
    if not process or process.poll() is not None:
        requests, theirs = socket.socketpair()
        with theirs:
            command = [*prefix, sys.executable, __file__]
            process = subprocess.Popen(command, stdin=theirs, cwd="/", env=_AT_START)
        _SERVERS[prefix] = process, requests
    return requests


def _serve():
    sys.path[0] = os.path.dirname(sys.executable)  # As for the real command.
    import bundler

    for module in pkgutil.walk_packages(bundler.__path__, "bundler."):
        if not module.name.startswith(_NOT_IMPORTED):
            importlib.import_module(module.name)
    gc.freeze()
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no child needs waiting for.
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), requests.detach())
            _answer(socket.socket(fileno=descriptors[0]), descriptors[1:])
            os._exit(0)
        for each in descriptors:
            os.close(each)


def _answer(client, outputs):
    timeout, *request = pickle.load(client.makefile("rb"))
    if not (pid := os.fork()):
        os.close(client.detach())
        os._exit(_run(*request, outputs))

    signal.signal(signal.SIGALRM, lambda *_: os.kill(pid, signal.SIGKILL))
    signal.alarm(timeout)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    client.sendall(b"%d" % status if signal.alarm(0) else b"timeout")


def _run(argv, cwd, variables, outputs):
    from bundler.cli import main

    gc.set_threshold(1_000_000)  # As the real program does.
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv, tempfile.tempdir = argv, None
    for number, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)
    try:
        main()
    except SystemExit as ending:
        return ending.code
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()


if __name__ == "__main__":
    _serve()
