import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from headrace.local.broker import LocalBroker
from headrace.local.node import VERSION
from headrace.local.sources import throwaway_broker
from tests.support.users import User
from tests.support.vhost import VirtualHost

pytest_plugins = ["tests.support.limits"]

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")

for variable in list(os.environ):
    if variable.startswith("HEADRACE_") and not variable.startswith("HEADRACE_TEST_"):
        del os.environ[variable]

RABBITMQ = os.environ.get("HEADRACE_TEST_RABBITMQ") or VERSION
# These cut the broker's waits for statistics, consumer timeouts and dead-letter retries to a second or two.
QUICK_STATISTICS = [
    "collect_statistics_interval = 500",
    "management.db_cache_multiplier = 0",
    "management.sample_retention_policies.global.605 = 1",
    "management.sample_retention_policies.basic.605 = 1",
    "management.sample_retention_policies.detailed.605 = 1",
]
QUICK_TICKS = (
    "-rabbit channel_tick_interval 500 -rabbit quorum_tick_interval 500 "
    "-rabbit dead_letter_worker_publisher_confirm_timeout 2000"
)


@pytest.fixture(scope="session")
def make_broker():
    """Builds a broker of the version under test, with more lines for rabbitmq.conf. Enter it to start it."""
    return lambda *config: LocalBroker(RABBITMQ, config=[*QUICK_STATISTICS, *config], erlang_args=QUICK_TICKS)


@pytest.fixture(scope="session")
def broker():
    """Shared by the tests of one process: never stop it or raise an alarm on it."""
    with throwaway_broker(RABBITMQ, config=QUICK_STATISTICS, erlang_args=QUICK_TICKS) as shared:
        yield shared


@pytest.fixture
def vhost(broker):
    fresh = VirtualHost(broker)
    yield fresh
    fresh.delete()


@pytest.fixture
def make_user(vhost):
    """Makes users of the `vhost` who are not administrators."""
    users = []

    def make(**options):
        users.append(User(vhost, **options))
        return users[-1]

    yield make
    for user in users:
        vhost.api(f"users/{user.name}", "DELETE")


@pytest.fixture
def own_broker(make_broker):
    """For a test that kills its broker or raises an alarm."""
    with make_broker() as own:
        yield own


@pytest.fixture
def own_vhost(own_broker):
    return VirtualHost(own_broker)


@pytest.fixture
def headrace(tmp_path):
    """Runs the command line in `tmp_path`. Keywords go to `subprocess.run`."""

    def run(*args, **options):
        defaults = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 150, "input": ""}
        return subprocess.run([sys.executable, "-m", "headrace", *map(str, args)], **defaults | options)

    return run
