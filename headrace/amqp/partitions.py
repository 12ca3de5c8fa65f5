"""Making sure that the broker has as many partitions as the config says."""

from headrace.amqp.channel import Channel
from headrace.amqp.errors import ACCESS_REFUSED, NOT_FOUND, Closed
from headrace.amqp.link import Link
from headrace.config.topology import partition_queue

_REMEDY = (
    "Keys would move to other partitions and lose their order. Restore the setting; or else stop the "
    "publishers, let the workers empty the old queues, and delete those."
)


async def count_mismatch(link: Link, queue: str, count: int) -> str | None:
    """What is wrong, if the queue exists with another number of partitions or with none.

    Partition 0 is declared last, so a set that has it is complete.
    """
    if await _exists(link, queue):
        return f"Queue {queue!r} exists without partitions, but this config gives it {count}. {_REMEDY}"
    if await _exists(link, partition_queue(queue, count)):
        return f"Queue {queue!r} has more partitions than the {count} of this config. {_REMEDY}"
    last = partition_queue(queue, count - 1)
    if await _exists(link, partition_queue(queue, 0)) and await _exists(link, last) is False:
        return (
            f"Queue {queue!r} has no {last!r}, so fewer partitions than the {count} of this config. {_REMEDY}"
        )
    return None


async def _exists(link: Link, queue: str) -> bool | None:
    """None if the broker will not say, as for a narrow login or a queue whose node is down."""
    async with link.borrow(Channel) as channel:
        try:
            await channel.count(queue)
        except Closed as error:
            if error.code not in (NOT_FOUND, ACCESS_REFUSED):
                raise
            return False if "no queue" in str(error) else None
    return True
