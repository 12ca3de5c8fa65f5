"""Reading, redriving and purging the dead letters of a work queue."""

import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from headrace.amqp import frames
from headrace.amqp.keeping import CannotCopy
from headrace.amqp.properties import for_copy
from headrace.amqp.receiving import RawMessage, raw_of
from headrace.amqp.scan import Fate, Scan, Send
from headrace.config import Config
from headrace.config.topology import dead_queue
from headrace.core import headers as names
from headrace.core.errors import HeadraceError, PublishError
from headrace.core.timing import now_ms
from headrace.operations.letters import Letter, Selection


class DeadLetters:
    """The first `limit` of a queue's dead letters that match `selection`.

    With `copies` false, the caller vouches that no policy limits the dead queue's deliveries.
    """

    def __init__(
        self, config: Config, queue: str, selection: Selection, limit: int | None, *, copies: bool = True
    ) -> None:
        self._config = config
        self._queue = queue
        self._selection = selection
        self._limit = limit
        self._copies = copies
        self.total = 0  # in the dead queue at the start, matching or not

    async def read(self, visit: Callable[[Letter], object]) -> int:
        """Pass each to `visit`, and leave it in the queue. Returns how many there were."""

        def keep(letter: Letter) -> Fate:
            visit(letter)
            return Fate.KEEP

        return await self._scan(keep, self._limit)

    async def redrive(self, rate: float | None) -> int:
        """Send each back as a first attempt. It leaves the dead queue only when its copy is confirmed."""

        def send_back(letter: Letter) -> Send:
            original, fresh = raw_of(letter.message).properties, {names.ENQUEUED_AT: now_ms()}
            copy = for_copy(original, letter.routing_key, fresh, drop=(*names.HISTORY, names.EXPIRES_AT))
            return Send(frames.route("", self._queue), copy)

        return await self._scan(send_back, self._limit, rate=rate)

    async def purge(self, confirm: Callable[[int], Awaitable[bool]] | None) -> int | None:
        """Delete exactly those that `confirm` was asked about. None for a no.

        Nothing is held while it asks, so they are found again by their content.
        """
        if confirm is None:
            keeps_some = self._limit is not None or self._selection != Selection()
            return await self._scan(lambda _: Fate.REMOVE, self._limit, keeps_some=keeps_some)
        doomed: Counter[bytes] = Counter()
        if not (found := await self.read(lambda letter: doomed.update([_fingerprint(letter)]))):
            return 0
        if not await confirm(found):
            return None

        def remove_if_doomed(letter: Letter) -> Fate:
            if not doomed[fingerprint := _fingerprint(letter)]:
                return Fate.SKIP
            doomed[fingerprint] -= 1
            return Fate.REMOVE

        return await self._scan(remove_if_doomed, found)

    async def _scan(
        self,
        decide: Callable[[Letter], Fate | Send],
        limit: int | None,
        *,
        rate: float | None = None,
        keeps_some: bool = True,
    ) -> int:
        now = datetime.now(UTC)

        def if_selected(message: RawMessage) -> Fate | Send:
            letter = Letter.read(message)
            return decide(letter) if self._selection.matches(letter, now) else Fate.SKIP

        broker, queue, copies = self._config.broker, dead_queue(self._queue), self._copies and keeps_some
        scan = Scan(broker, queue, if_selected, limit=limit, rate=rate, copies=copies)
        try:
            await scan.run()
        except PublishError as error:
            raise HeadraceError(f"Stopped after {scan.done:,}; the rest are still dead. {error}") from None
        except CannotCopy as error:
            raise HeadraceError(f"{error} If you know that no limit applies, pass --no-copies.") from None
        self.total = scan.total
        return scan.done


def _fingerprint(letter: Letter) -> bytes:
    digest = hashlib.sha256(ascii((letter.id, letter.failed_at, letter.error)).encode())
    digest.update(letter.message.body)
    return digest.digest()
