"""A job that does nothing, on procrastinate, in a venv of its own: theirs.py URL JOBS CONCURRENCY POOL"""

import logging
import sys

import procrastinate
import uvloop

logging.disable(logging.WARNING)
url, (count, concurrency, pool) = sys.argv[1], map(int, sys.argv[2:])
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url, min_size=pool, max_size=pool))


@app.task(name="nothing")
async def nothing(number: int) -> None:
    pass


async def main() -> None:
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await nothing.batch_defer_async(*({"number": number} for number in range(count)))
        await app.connector.execute_query_async("ANALYZE")
        await app.run_worker_async(concurrency=concurrency, wait=False)


uvloop.run(main())
