"""The application of the fault tests with no broker. It writes down when each job starts and ends."""

import asyncio
import json
import os
import signal
import time

from headrace import Message, Worker, jobs

worker = Worker()
book = os.open(os.environ["LOGBOOK"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(event, message):
    os.write(book, f"{json.dumps([event, message.id, os.getpid(), time.time()])}\n".encode())


@worker.handler("q")
async def work(amount: int, message: Message):
    note("start", message)
    try:
        if amount < 0:
            await asyncio.sleep(0.02)
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(0.1)
        return amount + sum(jobs.parent_results(message))
    finally:
        note("end", message)
