"""What the suite says of timeouts and skips."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TESTS = """
import asyncio, pytest

async def wait_for_the_reply():
    await asyncio.Event().wait()

@pytest.mark.timeout(3, func_only=True)
async def test_hangs():
    await wait_for_the_reply()

def test_skips():
    pytest.skip("Needs a tool.")

def test_is_quick():
    pass
"""


@pytest.mark.slow
def test_a_timeout_shows_where_tasks_wait_a_long_test_is_listed_and_a_skip_fails_in_ci(tmp_path):
    (tmp_path / "test_sample.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "-p", "tests.support.limits"]
    env = os.environ | {"CI": "true", "PYTEST_ADDOPTS": ""}
    done = subprocess.run([*command, tmp_path], cwd=ROOT, env=env, capture_output=True, text=True)
    waits, _, near = done.stdout.partition("tests close to their time limit")
    assert "in wait_for_the_reply\n    await asyncio.Event().wait()" in waits
    assert "test_hangs took" in near and "test_is_quick" not in near
    assert "No test may be skipped in CI. Skipped: Needs a tool." in done.stdout
    assert "2 failed, 1 passed" in done.stdout
