"""Runs in a process of its own, since Django's settings are global: on_django.py URL DRIVER"""

import sys
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import urlsplit

from headrace import ConfigError, jobs

assert not {"django", "sqlalchemy", "asyncpg"} & set(sys.modules)
url, driver = urlsplit(sys.argv[1]), sys.argv[2]
if driver == "psycopg2":
    sys.modules["psycopg"] = None  # Django would prefer it


def main():
    from django.conf import settings
    from django.db import connection, connections, transaction

    login = {"USER": url.username, "PASSWORD": url.password, "HOST": url.hostname, "PORT": url.port}
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.path[1:], **login}
    settings.configure(DATABASES={"default": database}, USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    assert connection.Database.__name__ == driver
    with suppress(ConfigError):
        jobs.once(connection, "credit", "m1")
        raise AssertionError("once() ran outside a transaction")
    with transaction.atomic():
        with suppress(KeyError), transaction.atomic():
            assert jobs.once(connection, "credit", "m1")
            jobs.enqueue(connection, "q", "rolled back")
            raise KeyError
        assert [jobs.once(connection, "credit", "m1") for _ in range(2)] == [True, False]
        tuesday = datetime(2100, 1, 5, 9, tzinfo=UTC)
        payload = {"text": "100% of %(id)s, $1 and :name \0 é"}
        id = jobs.enqueue(connections["default"], "q", payload, run_at=tuesday)
    assert jobs.get(connection, id).run_at == tuesday
    print(id)


main()
