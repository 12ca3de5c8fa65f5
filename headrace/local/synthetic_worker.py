"""The worker of the soak and of tests. It needs the environment of `synthetic.variables`."""

from headrace.core.message import Message
from headrace.local.synthetic import Job, assignment, perform
from headrace.worker.worker import Worker

queue, journal = assignment()
worker = Worker()


@worker.handler(queue)
async def work(job: Job, message: Message) -> None:
    await perform(job, message.attempt, journal)
