"""Run it from the checkout: python -m benchmarks.jobs"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import click
import psycopg

from headrace import jobs
from headrace.jobs.pump import BATCH, CLAIM
from headrace.local.broker import LocalBroker
from headrace.local.workers import WorkerGroup, WorkerProcess
from tests.support.postgres import Postgres
from tests.support.vhost import VirtualHost

HERE = Path(__file__).parent
PROCRASTINATE = "procrastinate==3.10.0"
CONCURRENCIES = (15, 100)

# Both rates run from the first start to the last end, by the database's own records.
OUR_RATE = """SELECT count(*), extract(epoch FROM max(finished_at) - min(started_at))::float8
    FROM headrace_jobs.jobs WHERE outcome = 'completed' AND queue = 'bench'"""
THEIR_RATE = """SELECT count(*) FILTER (WHERE type = 'succeeded'),
    extract(epoch FROM max(at) - min(at))::float8
    FROM procrastinate_events WHERE type IN ('started', 'succeeded')"""
UNFINISHED = "SELECT EXISTS (SELECT FROM headrace_jobs.jobs WHERE send_at IS NOT NULL OR sent_at IS NOT NULL)"
HISTORY = """INSERT INTO headrace_jobs.jobs (id, queue, payload, run_at, outcome, finished_at)
    SELECT lpad(to_hex(n), 32, '0')::uuid, 'bench', '{"number": 0}', now(), 'completed', now()
    FROM generate_series(1, %s::int) n"""


@click.command()
@click.option("--jobs", "count", type=click.IntRange(BATCH, 100_000), default=5000, show_default=True)
@click.option("--finished", type=click.IntRange(0, 10**7), default=1_000_000, show_default=True)
@click.option("--venv", type=click.Path(path_type=Path), help="Keep procrastinate's venv here between runs.")
def main(count: int, finished: int, venv: Path | None) -> None:
    """Jobs a second beside procrastinate, and the cost of a claim among many finished jobs."""
    with tempfile.TemporaryDirectory() as folder, Postgres(durable=True) as postgres:
        python = install_procrastinate(venv or Path(folder, "venv"))
        with LocalBroker() as broker:
            for concurrency in CONCURRENCIES:
                mine = ours(filled(postgres, count), VirtualHost(broker), count, concurrency, Path(folder))
                other = theirs(postgres.create(), python, count, concurrency)
                click.echo(
                    f"Concurrency {concurrency}: Headrace {mine:,.0f} jobs/s, "
                    f"procrastinate {other:,.0f} jobs/s, ratio {mine / other:.1f}"
                )
        none, many = claim_seconds(filled(postgres, count), filled(postgres, count, finished), count)
        click.echo(
            f"A claim of {BATCH}: {none * 1000:.1f} ms among no finished jobs, "
            f"{many * 1000:.1f} ms among {finished:,}, ratio {many / none:.2f}"
        )


def install_procrastinate(venv: Path) -> Path:
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run(
        [python, "-m", "pip", "install", "-q", PROCRASTINATE, "psycopg[binary]", "uvloop"], check=True
    )
    return python


def filled(postgres: Postgres, count: int, finished: int = 0) -> str:
    url = postgres.create()
    with psycopg.connect(url) as connection:
        jobs.migrate(connection)
        connection.execute(HISTORY, [finished])
        for number in range(count):
            jobs.enqueue(connection, "bench", {"number": number})
        connection.execute("ANALYZE")
    return url


def ours(url: str, vhost: VirtualHost, count: int, concurrency: int, folder: Path) -> float:
    env = vhost.env(HEADRACE_JOBS__URL=url)
    env |= {f"HEADRACE_QUEUES__BENCH__{key}": str(concurrency) for key in ("CONCURRENCY", "PREFETCH")}
    with (
        WorkerGroup("ours:worker", env=env, cwd=HERE) as fleet,
        psycopg.connect(url, autocommit=True) as connection,
    ):
        fleet.start().wait_ready()
        with closing(
            WorkerProcess(["jobs", "relay"], log=folder / "relay.log", env=env, cwd=folder)
        ) as relay:
            relay.wait_until(
                lambda: time.sleep(0.5) or connection.execute(UNFINISHED).fetchone() == (False,), 600
            )
    return rate(url, OUR_RATE, count)


def theirs(url: str, python: Path, count: int, concurrency: int) -> float:
    subprocess.run([python, HERE / "theirs.py", url, str(count), str(concurrency)], check=True, timeout=1800)
    return rate(url, THEIR_RATE, count)


def rate(url: str, statement: str, count: int) -> float:
    with psycopg.connect(url) as connection:
        [(done, seconds)] = connection.execute(statement)
    if done != count:
        raise click.ClickException(f"Only {done:,} of {count:,} jobs were completed.")
    return count / seconds


def claim_seconds(empty: str, full: str, count: int) -> list[float]:
    """The median claim in each database, taken in turns while the backlog drains."""
    claim = {"queue": "bench", "rows": BATCH, "bytes": 10**9, "lease": timedelta(hours=1)}
    sent = "UPDATE headrace_jobs.jobs SET send_at = NULL, sent_at = now() WHERE id = ANY (%s)"
    options = {"autocommit": True, "prepare_threshold": None}
    with psycopg.connect(empty, **options) as first, psycopg.connect(full, **options) as second:
        first.execute("CHECKPOINT")
        times: dict[psycopg.Connection, list[float]] = {first: [], second: []}
        for _ in range(count // BATCH):
            for connection, taken in times.items():
                started = time.perf_counter()
                rows = connection.execute(CLAIM, claim).fetchall()
                taken.append(time.perf_counter() - started)
                assert len(rows) == BATCH
                connection.execute(sent, [[row[0] for row in rows]])
    return [statistics.median(taken) for taken in times.values()]


main()
