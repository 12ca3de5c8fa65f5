"""Jobs that do next to nothing, on Headrace."""

import time

from headrace import Message, Worker, jobs

worker = Worker()


@worker.handler("bench")
async def nothing(body: dict[str, int]) -> None:
    pass


@worker.handler("clock")
async def tell_time() -> float:
    return time.time()


@worker.handler("gather")
async def count_parents(message: Message) -> int:
    return len(jobs.parent_results(message))
