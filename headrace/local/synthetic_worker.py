"""The worker of the soak and of tests. It needs the environment of `synthetic.variables`."""

from contextlib import nullcontext

from headrace.core.message import Message
from headrace.local.synthetic import Job, assignment, dependency, perform
from headrace.worker.worker import Worker

queue, journal = assignment()
shared = dependency()
worker = Worker()


@worker.handler(queue)
async def work(job: Job, message: Message) -> None:
    async with shared.call() if shared else nullcontext():
        await perform(job, message.attempt, journal)
