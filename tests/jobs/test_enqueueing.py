"""The options of `enqueue`, its bulk form, `wait` and listing, with no worker."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import psycopg
import pytest
from opentelemetry.sdk.trace import TracerProvider

from headrace import ConfigError, jobs
from headrace.jobs import NewJob, enqueueing


def test_many_jobs_are_added_in_order_each_with_its_own_options(url, db):
    earlier = jobs.enqueue(db, "q", "earlier", key="taken")
    payloads = ["\0", NewJob(2, key="k", priority=3), NewJob(3, key="k"), NewJob(4, key="taken")]
    with psycopg.connect(url) as mine:
        jobs.enqueue_many(mine, "q", payloads)
        mine.rollback()
        ids = jobs.enqueue_many(mine, "q", iter([*payloads, NewJob(5, run_at=timedelta(days=1))]))
        assert jobs.enqueue_many(mine, "q", []) == []
    stored = [(job.payload, job.priority, job.state) for job in (jobs.get(db, id) for id in ids)]
    assert stored == [
        ("\0", 0, "waiting"),
        (2, 3, "waiting"),
        (2, 3, "waiting"),
        ("earlier", 0, "waiting"),
        (5, 0, "delayed"),
    ]
    assert (ids[3], len(jobs.list_jobs(db))) == (earlier, 4)


def test_bulk_calls_with_the_same_keys_in_any_order_do_not_deadlock(url):
    def enqueue(step):
        with psycopg.connect(url) as mine:
            return set(jobs.enqueue_many(mine, "q", [NewJob(n, key=n) for n in range(300)[::step]]))

    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(enqueue, [1, -1] * 2)
    assert len(first) == 300
    assert others == [first] * 3


def test_a_key_is_free_once_its_job_has_ended_only_if_that_was_asked_for(db):
    kept = jobs.enqueue(db, "q", 1, key="kept")
    first = jobs.enqueue(db, "q", 1, key="k", key_until="ended")
    assert jobs.enqueue(db, "q", 2, key="k", key_until="ended") == first
    jobs.cancel(db, kept), jobs.cancel(db, first)
    assert jobs.enqueue(db, "q", 2, key="kept", key_until="ended") == kept
    second = jobs.enqueue(db, "q", 3, key="k", key_until="ended")
    assert (jobs.retry(db, first).key, jobs.get(db, second).key) == (None, "k")


def test_of_many_that_race_for_a_freed_key_one_gets_it(url, db):
    jobs.cancel(db, ended := jobs.enqueue(db, "q", 0, key="k", key_until="ended"))

    def enqueue(number):
        with psycopg.connect(url) as mine:
            return jobs.enqueue(mine, "q", number, key="k", key_until="ended")

    with ThreadPoolExecutor(6) as threads:
        [id] = set(threads.map(enqueue, range(6)))
    assert id != ended


def test_headers_take_the_current_span_and_leave_out_the_history_of_a_message(db):
    received = {"tenant": "acme", "x-headrace-attempt": 3, "x-death": [{"time": datetime.now(UTC)}]}
    with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
        headers = jobs.get(db, jobs.enqueue(db, "q", {}, headers=received)).headers
    assert headers.keys() == {"tenant", "traceparent"}
    assert f"{span.get_span_context().trace_id:032x}" in headers["traceparent"]


def test_bad_options_are_refused_without_spoiling_the_transaction(url, monkeypatch):
    cases = [
        ({"priority": 256}, "from 0 to 255"),
        ({"priority": -1}, "from 0 to 255"),
        ({"priority": "high"}, "whole number"),
        ({"headers": [("a", 1)]}, "a mapping"),
        ({"headers": {"a": b"bytes"}}, "cannot have the header 'a'"),
        ({"headers": {"a": [2**63]}}, "cannot have the header"),
        ({"headers": {"a": float("nan")}}, "cannot have the header"),
        ({"headers": {"é" * 128: 1}}, "255 bytes"),
        ({"headers": {"a": "x" * 16_000}}, "the limit is 16 KB"),
        ({"key_until": "ended"}, "needs a key"),
        ({"key": 1, "key_until": "done"}, '"pruned" or "ended"'),
        ({"after": str(uuid4())}, r"after=\[id\]"),
        ({"after": [uuid4()]}, "no job"),
        ({"after": [None]}, "no job"),
        ({"concurrency_limit": 2}, "needs a concurrency_key"),
        ({"concurrency_key": "c", "concurrency_limit": 0}, "from 1 to"),
    ]
    monkeypatch.setattr(enqueueing, "MAX_JOBS", 2)
    with psycopg.connect(url) as mine:
        for options, said in cases:
            with pytest.raises((ConfigError, jobs.JobError), match=said):
                jobs.enqueue(mine, "q", {}, **options)
        for payloads, said in [
            ({"a": 1}, "a list"),
            ([1, object()], r"payloads\[1\]"),
            ([1] * 3, "at most 2"),
        ]:
            with pytest.raises(ConfigError, match=said):
                jobs.enqueue_many(mine, "q", payloads)
        assert jobs.list_jobs(mine) == []


def test_wait_gives_the_ended_job_or_says_why_it_cannot(url, db):
    id = jobs.enqueue(db, "q", {})
    for timeout in (0, 0.02, "20ms", timedelta(milliseconds=20)):
        with pytest.raises(TimeoutError, match="still waiting"):
            jobs.wait(db, id, timeout=timeout)
    with pytest.raises(jobs.JobError, match="no job"):
        jobs.wait(db, uuid4())
    with psycopg.connect(url) as mine:
        with pytest.raises(jobs.JobError, match="Commit, and then wait"):
            jobs.wait(mine, jobs.enqueue(mine, "q", {}))
        mine.rollback()
        mine.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        with pytest.raises(ConfigError, match="never sees a job end"):
            jobs.wait(mine, id)
        mine.rollback()
        with ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(jobs.wait, mine, id)
            jobs.cancel(db, id)
            assert waiting.result().state == "cancelled"


@pytest.mark.parametrize("quiet", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_page_of_a_quiet_queue_reads_only_its_own_rows(db, quiet):
    db.execute(
        """INSERT INTO headrace_jobs.jobs (id, queue, payload, run_at, outcome)
        SELECT lpad(to_hex(n), 32, '0')::uuid, CASE WHEN n <= %s THEN 'quiet' ELSE 'busy' END, '{}', now(),
            'completed' FROM generate_series(1, 20000) n""",
        [quiet],
    )
    db.execute("ANALYZE headrace_jobs.jobs")
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'jobs'"
    with db.transaction():
        [(before,)] = db.execute(read)
        page = jobs.list_jobs(db, queue="quiet", limit=50)
        assert len(jobs.list_jobs(db, queue="quiet", limit=50, before=page[-1].id)) == 50
        assert jobs.list_jobs(db, queue="quiet", state="waiting") == []
        assert db.execute(read).fetchone()[0] - before < 1000
