import asyncio

from headrace.core.tasks import Background
from tests.support.virtual_time import run_in_virtual_time


def test_a_loop_that_fails_is_logged_and_started_again_until_its_block_ends(caplog):
    errors, ended = [RuntimeError("a bug"), asyncio.CancelledError()], []

    async def work():
        if errors:
            raise errors.pop(0)
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async def main():
        async with Background() as background:
            background.start("Counting", work)
            await asyncio.sleep(60)
            assert not errors and not ended

    run_in_virtual_time(main())
    assert ended == [True] and caplog.text.count("Counting failed unexpectedly, and starts again") == 2
