"""The program behind `--fork-commands`. It forks for each request, and answers with the pid and exit code."""

import gc
import json
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path

# These bring in most of what any command needs, and start no thread, which a fork would lose.
COMMANDS = ["bus", "declare", "dlq", "doctor", "explain", "k8s", "prefetch", "run", "status"]


def wait_to_be_forked():
    """Returns a request, and only in the child that is to carry it out."""
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def become_command(args, env, cwd, output):
    for number, path in enumerate([os.devnull, Path(output, "stdout"), Path(output, "stderr")]):
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(opened, number)
        os.close(opened)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path.insert(0, cwd)  # as `python -m` does
    sys.argv[1:] = args
    runpy.run_module("headrace", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    gc.disable()
    for name in COMMANDS:
        import_module(f"headrace.cli.{name}")
    gc.freeze()
    gc.enable()
    become_command(**wait_to_be_forked())
