"""Checks of what the user in `broker.url` may do."""

from collections.abc import AsyncIterator

from headrace.amqp.management import ApiRefused
from headrace.amqp.pauses import pause_name
from headrace.amqp.probing import lacking
from headrace.amqp.reports import idle_exchange, reports_exchange
from headrace.config import permissions as needed
from headrace.config.permissions import Access, Need
from headrace.config.topology import members_exchange
from headrace.operations.doctor.examination import Examination
from headrace.operations.findings import Finding

_PAUSE = "follow `headrace pause` quietly, and see when one ends"
_REPORT = "report its load, for the scaler, the console and `headrace status --active`"


async def permissions(examination: Examination) -> AsyncIterator[Finding]:
    config = examination.config
    needs = [
        *(need for queue in examination.queues for need in needed.to_work(config, queue)),
        *(need for queue in examination.queues for need in needed.to_isolate(config, queue)),
        *(need for wanted in examination.topologies.values() for need in needed.to_declare(wanted)),
    ]
    optional = []
    for queue in examination.queues:
        reporting = [
            Need("configure", reports_exchange(queue), _REPORT),
            Need("write", reports_exchange(queue), _REPORT),
        ]
        if config.queue(queue).partitions:
            accesses: tuple[Access, ...] = ("configure", "write", "read")
            needs += [Need(each, members_exchange(queue), "share the partitions out") for each in accesses]
        if config.queue(queue).scaling.mode == "measured":
            needs += reporting
        elif config.queue(queue).declare:
            optional += [*reporting, Need("configure", idle_exchange(queue), _REPORT)]
        if config.queue(queue).declare:
            names = (name := pause_name(queue), f"{name}.none", f"{name}.changing")
            optional += [*(Need("configure", each, _PAUSE) for each in names), Need("read", name, _PAUSE)]
    needs += optional
    for need in await lacking(examination.link, needs):
        yield Finding(
            "info" if need in optional else "error",
            f"The user lacks the {need.access} permission on {need.name!r}.",
            f"A worker needs it to {need.purpose}.",
            f"Grant it. The narrowest {need.access} pattern is {needed.pattern(needs, need.access)}",
        )


async def management_api(examination: Examination) -> AsyncIterator[Finding]:
    """KEDA's request is the one that lists a queue, which takes the tag and no permission."""
    if (error := examination.api_error) is None:
        return
    is_refused = isinstance(error, ApiRefused) and error.status in (401, 403)
    yield Finding(
        "warning",
        f"Could not see the management API: {error}.",
        "Workers cannot watch for policies that lose messages, and KEDA cannot read a backlog this way.",
        "Give the user the management tag." if is_refused else "Set broker.management_url to where it is.",
    )
