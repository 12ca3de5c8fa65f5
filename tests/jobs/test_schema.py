import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest

from headrace import Config, ConfigError, Worker, jobs
from headrace.core.errors import HeadraceError
from headrace.jobs import schema
from headrace.jobs.database import Database, DatabaseError
from headrace.jobs.schema import VERSION
from tests.support.postgres import PASSWORD
from tests.support.proxy import Proxy
from tests.support.running import running
from tests.support.waiting import async_until

VERSION_1 = Path(__file__).with_name("version_1.sql")  # from pg_dump; never regenerate it


def version_1(postgres):
    url = postgres.create()
    with psycopg.connect(url) as connection:
        connection.execute(VERSION_1.read_text())
    return url


def restored(postgres):
    with psycopg.connect(url := version_1(postgres)) as connection:
        jobs.migrate(connection)
    return url


def test_there_is_one_migration_for_each_version():
    names = sorted(file.name for file in files("headrace.jobs").joinpath("migrations").iterdir())
    assert names == [f"{version:04}.sql" for version in range(1, VERSION + 1)]


def test_of_many_migrations_at_once_one_does_the_work(postgres):
    url = postgres.create() + "?options=-c%20default_transaction_isolation%3Dserializable"

    def migrate(_):
        with psycopg.connect(url) as connection:
            return jobs.migrate(connection)

    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(migrate, range(9))) == [[]] * 8 + [list(range(1, VERSION + 1))]


async def test_a_newer_schema_is_refused_by_migrate_the_relay_and_the_worker(configure, db, relaying):
    db.execute("INSERT INTO headrace_jobs.migrations (version) VALUES (99)")
    worker, said = Worker(), "version 99, newer than this release"
    worker.handler("q")(lambda: None)
    with pytest.raises(ConfigError, match=said):
        jobs.migrate(db)
    for part in (relaying(configure()), running(worker, configure())):
        with pytest.raises(ConfigError, match=said):
            await part.__aenter__()


def test_a_database_that_cannot_hold_all_text_is_refused(postgres):
    url = postgres.create("ENCODING 'LATIN1' TEMPLATE template0")
    with psycopg.connect(url) as connection, pytest.raises(ConfigError, match="UTF8"):
        jobs.migrate(connection)


async def test_the_encoding_that_initdb_picks_without_a_locale_holds_any_text(postgres, configure, relaying):
    url, worker = postgres.create("ENCODING 'SQL_ASCII' TEMPLATE template0"), Worker()
    config = configure({"url": url})

    @worker.handler("q")
    async def echo(body: dict):
        return body

    with psycopg.connect(url, autocommit=True) as db:
        jobs.migrate(db)
        id = jobs.enqueue(db, "q", {"şehir": "東京\0"}, key="ç")
        assert jobs.enqueue(db, "q", {}, key="ç") == id
        async with running(worker, config), relaying(config):
            await async_until(lambda: jobs.get(db, id).state == "completed")
        job = jobs.get(db, id)
    assert (job.id, job.key, job.result) == (id, "ç", {"şehir": "東京\0"})


def test_version_1_migrates_to_the_schema_that_a_new_database_gets(postgres, url):
    def dumped(url):
        dump = subprocess.check_output([postgres.bin / "pg_dump", "--schema-only", url], text=True)
        return [line for line in dump.splitlines() if not line.startswith("\\")]

    assert dumped(restored(postgres)) == dumped(url)


@pytest.mark.parametrize("source", ["rabbitmq", "postgres"])
async def test_jobs_stored_by_version_1_open_and_the_unfinished_ones_run(
    postgres, configure, relaying, source
):
    url, worker = restored(postgres), Worker()

    @worker.handler("q")
    async def echo(body, message):
        return [body, message.attempt]

    config = configure({"url": url, "resend_after": "50ms"}, timeout="500ms", source=source)
    with psycopg.connect(url, autocommit=True) as db:

        def stored():
            return {job.key: (job.state, job.attempts, job.result) for job in jobs.list_jobs(db)}

        assert stored() == {
            "completed": ("completed", 1, {"rows": 3}),
            "failed": ("failed", 2, None),
            "cancelled": ("cancelled", 0, None),
            "delayed": ("delayed", 0, None),
            "unsent": ("waiting", 0, None),
            "sent": ("waiting", 0, None),
            "abandoned": ("waiting", 1, None),
        }
        with db.transaction():
            assert not jobs.once(db, "credit", "m1")
        async with running(worker, config), relaying(config):
            await async_until(
                lambda: not any(state in ("waiting", "active") for state, *_ in stored().values())
            )
        assert [stored()[key] for key in ("unsent", "sent", "abandoned")] == [
            ("completed", 1, ["unsent", 1]),
            ("completed", 1, ["sent", 1]),
            ("completed", 2, ["abandoned", 2]),
        ]


async def test_a_server_that_stops_answering_is_given_up_and_replaced(url):
    with Proxy(url) as proxy:
        async with Database(Config(jobs={"url": proxy.url}).jobs, "test") as database:
            await database.open()
            proxy.stall()
            database._timeout = 0.1
            with pytest.raises(DatabaseError):
                await database.query("SELECT 1")
            database._timeout = 60
            assert await database.query("SELECT 1") == [(1,)]


def test_a_migration_leaves_the_version_that_the_first_release_checks(url, db):
    assert db.execute("SELECT max(version) FROM headrace_jobs.migrations").fetchone() == (1,)
    db.execute("INSERT INTO headrace_jobs.additions (version) VALUES (99)")
    assert jobs.migrate(db) == []


def test_the_first_releases_enqueue_works_on_the_migrated_tables(db):
    statement = """INSERT INTO headrace_jobs.jobs (id, queue, key, payload, run_at, send_at)
        VALUES (gen_random_uuid(), 'q', 'k', '1', now(), now())
        ON CONFLICT (queue, key) WHERE key IS NOT NULL DO NOTHING RETURNING id::text"""
    [(id,)] = db.execute(statement)
    assert db.execute(statement).fetchall() == []
    assert jobs.enqueue(db, "q", 2, key="k") == id


def test_a_narrow_login_can_do_after_the_migration_what_it_could_before(postgres):
    url, login = version_1(postgres), f"Web {uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(f'CREATE ROLE "{login}"; GRANT USAGE ON SCHEMA headrace_jobs TO "{login}"')
        db.execute(f'GRANT SELECT, INSERT ON headrace_jobs.jobs TO "{login}"')
        with pytest.raises(ConfigError, match=r"earlier release\. Run: headrace jobs migrate"):
            jobs.enqueue(db, "q", {})
        assert jobs.migrate(db) == [2]
        db.execute(f'SET ROLE "{login}"')
        assert jobs.get(db, jobs.enqueue(db, "q", {}, key=1)).state == "waiting"
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            db.execute("DELETE FROM headrace_jobs.dependencies")


@pytest.mark.slow
def test_a_migration_gives_up_on_an_open_transaction_instead_of_stalling_everyone(postgres, monkeypatch):
    monkeypatch.setattr(schema, "LOCK_TRIES", 1)
    with psycopg.connect(url := version_1(postgres)) as forgotten, psycopg.connect(url) as db:
        forgotten.execute("SELECT FROM headrace_jobs.jobs")
        with pytest.raises(HeadraceError, match="an open transaction"):
            jobs.migrate(db)
        forgotten.rollback()
        assert jobs.migrate(db) == [2]


async def test_a_new_connection_reads_the_url_file_again(url, tmp_path):
    (file := tmp_path / "url").write_text(url.replace(PASSWORD, "old"))
    async with Database(Config(jobs={"url_file": file}).jobs, "test") as database:
        with pytest.raises(ConfigError, match="authentication failed"):
            await database.open()
        file.write_text(url)
        await database.open()
        await database.close()
        file.write_text("")
        assert await database.query("SELECT 1") == [(1,)]


def test_a_login_that_may_create_no_schema_migrates_the_one_that_it_was_given(postgres):
    login = f"app_{uuid4().hex}"
    with psycopg.connect(postgres.create(), autocommit=True) as db:
        db.execute(f"CREATE ROLE {login}; SET ROLE {login}")
        with pytest.raises(ConfigError, match=r"permission denied for database .* owns the schema"):
            jobs.migrate(db)
        db.execute(f"RESET ROLE; CREATE SCHEMA headrace_jobs AUTHORIZATION {login}; SET ROLE {login}")
        assert jobs.migrate(db) == [1, 2]
        assert jobs.get(db, jobs.enqueue(db, "q", {})).state == "waiting"
