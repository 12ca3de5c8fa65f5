"""A pytest plugin that runs the command line for tests.

Most of a short command's time goes on imports. With `--fork-commands`, each is instead a fork of a process
that has done them. Without it, as in `make test-oldest`, each starts from nothing, as a user's does.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

_SERVER = Path(__file__).with_name("command_server.py")
_PLAIN_OPTIONS = {"cwd", "capture_output", "text", "timeout", "input", "env"}


def pytest_addoption(parser):
    parser.addoption("--fork-commands", action="store_true", help="fork each command, to save its imports")


@pytest.fixture(scope="session")
def run_command(pytestconfig):
    """Takes the arguments of `headrace`, and the keywords of `subprocess.run`."""
    if not pytestconfig.getoption("--fork-commands"):
        yield _start_afresh
        return
    env, pipe = dict(os.environ), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-P", _SERVER], stdin=pipe, stdout=pipe, bufsize=0) as server:
        try:
            yield _Forking(server, env).run
        finally:
            server.kill()  # a fork of this process may hold its input open


def _start_afresh(args, **options):
    return subprocess.run([sys.executable, "-m", "headrace", *args], **options)


class _Forking:
    def __init__(self, server, env):
        self._server, self._env = server, env
        self._busy = threading.Lock()

    def run(self, args, **options):
        env = dict(options.get("env") or os.environ)
        if not self._can_fork(env, options) or not self._busy.acquire(blocking=False):
            return _start_afresh(args, **options)
        try:
            with tempfile.TemporaryDirectory() as folder:
                request = {"args": args, "env": env, "cwd": str(options["cwd"]), "output": folder}
                code = self._fork(request, options["timeout"])
                output = [Path(folder, name).read_text() for name in ("stdout", "stderr")]
        finally:
            self._busy.release()
        return subprocess.CompletedProcess(["headrace", *args], code, *output)

    def _can_fork(self, env, options):
        """Any other variable might be one that Python or a library reads when it starts."""
        changed = {name for name, _ in env.items() ^ self._env.items()} - {"PYTEST_CURRENT_TEST"}
        is_plain = options.keys() <= _PLAIN_OPTIONS and options["text"] and options["capture_output"]
        return is_plain and options["input"] == "" and all(name.startswith("HEADRACE_") for name in changed)

    def _fork(self, request, timeout):
        self._server.stdin.write(json.dumps(request).encode() + b"\n")
        pid = int(self._server.stdout.readline())
        try:
            if not select.select([self._server.stdout], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(["headrace", *request["args"]], timeout)
        except BaseException:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        finally:
            code = int(self._server.stdout.readline())
        return code
