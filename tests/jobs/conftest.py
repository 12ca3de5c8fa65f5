import asyncio
from contextlib import asynccontextmanager, suppress

import psycopg
import pytest

from headrace import jobs
from headrace.jobs.relay import Relay
from tests.support.waiting import async_until


@pytest.fixture(scope="session")
def template(postgres):
    with psycopg.connect(postgres.create()) as connection:
        jobs.migrate(connection)
        return connection.info.dbname


@pytest.fixture
def url(postgres, template):
    """A migrated database of the test's own."""
    yield (url := postgres.create(f"TEMPLATE {template}"))
    with psycopg.connect(postgres.url(), autocommit=True) as connection:  # before it is written to disk
        connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture
def db(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def configure(vhost, url):
    """A config with jobs on. Keywords are the settings of queue `q`."""

    def build(jobs=None, queues=None, **settings):
        queues = {"q": {"retry_delays": []} | settings} | (queues or {})
        return vhost.config(jobs={"url": url} | (jobs or {}), queues=queues, metrics={"enabled": False})

    return build


@pytest.fixture
def reaches(db):
    """Waits until a job is in a state, and returns it."""

    async def wait(id, state):
        return await async_until(lambda: (job := jobs.get(db, id)).state == state and job)

    return wait


@pytest.fixture
def relaying():
    """A relay inside the test's own loop, for the length of a block."""

    @asynccontextmanager
    async def run(config):
        relay = Relay(config)
        task = asyncio.create_task(relay.run())
        try:
            await async_until(lambda: task.done() or relay.is_ready)
            if not task.done():
                yield relay
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    return run
