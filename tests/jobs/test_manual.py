"""The docs page and the example, run as they are written."""

import json
import os
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest
from psycopg_pool import AsyncConnectionPool

from headrace import Config, Worker, jobs
from headrace.local import http
from headrace.local.ports import HOST, free_port, is_listening
from headrace.local.process import Process
from headrace.local.workers import WorkerGroup
from tests.support.running import counter, fill, running
from tests.support.waiting import async_until, until

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "jobs"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/guides/jobs.md").read_text(), re.DOTALL)


@pytest.fixture
def page():
    names = {}
    exec("\n".join(blocks("python")), names)
    return names


def test_the_pages_order_commits_with_its_two_jobs(page, db):
    db.execute("CREATE TABLE orders (id int)")
    id = page["place_order"](db, 7)
    listed = [(job.queue, job.state, job.payload) for job in jobs.list_jobs(db)]
    assert listed == [("invoices", "waiting", {"order": 7}), ("reminders", "delayed", {"order": 7})]
    assert jobs.get(db, id).key == "7"


def test_the_pages_schedule_is_valid():
    assert (
        Config(**tomllib.loads("".join(blocks("toml")))).jobs.schedules["nightly-report"].queue == "reports"
    )


async def test_the_pages_handlers_credit_a_repeated_plain_message_once_and_pass_its_key_on(
    page, url, db, vhost
):
    db.execute("CREATE TABLE accounts AS SELECT 0 AS balance")
    worker, config, keys = Worker(), vhost.config(), []
    acked = counter("headrace_messages_total", queue="credit", outcome="ack")

    async def post(path, json, headers):
        keys.append(headers["Idempotency-Key"])

    page["client"] = SimpleNamespace(post=post)
    for name in ("credit", "charge"):
        worker.handler(name)(page[name])
        await fill(config, name, [{"amount": 5}] * 3, id="payment-1")
    async with AsyncConnectionPool(url) as page["pool"], running(worker, config):
        await async_until(lambda: acked() == len(keys) == 3)
    assert db.execute("SELECT balance FROM accounts").fetchone() == (5,)
    assert set(keys) == {"charge-payment-1"}


@pytest.mark.slow
def test_the_examples_request_returns_before_any_worker_runs_and_its_status_is_polled(
    postgres, headrace, tmp_path
):
    env, port = os.environ | {"HEADRACE_JOBS__URL": postgres.create()}, free_port()
    assert headrace("jobs", "migrate", env=env, cwd=EXAMPLE).returncode == 0
    with (
        Process([sys.executable, "web.py", str(port)], log=tmp_path / "web.log", env=env, cwd=EXAMPLE) as web,
        WorkerGroup("app:worker", env=env, cwd=EXAMPLE) as fleet,
    ):
        web.wait_until(lambda: is_listening(port))
        with urlopen(Request(f"http://{HOST}:{port}/reports", b'{"up_to": 1000}')) as response:
            assert response.status == 202
            path = json.load(response)["status"]

        def status():
            return json.loads(http.request(port, path)[1])

        assert status() == {"state": "waiting", "attempts": 0, "result": None}
        assert http.request(port, "/reports/17")[0] == 404
        fleet.start()
        until(lambda: status()["state"] == "completed", 120)
        assert status()["result"] == {"primes": 168, "largest": 997}
