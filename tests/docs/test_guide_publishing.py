import asyncio

import pytest

from tests.support.reader import python, save_files, worker_running
from tests.support.running import has_ready

pytestmark = pytest.mark.slow


def test_all_but_the_delayed_message_reach_the_queue(vhost, tmp_path):
    save_files("guides/publishing.md", tmp_path)
    assert len(python(tmp_path, "send.py", env=vhost.env()).strip()) == 32
    python(tmp_path, "send_async.py", env=vhost.env())
    asyncio.run(has_ready(vhost, "orders", 1003))
    asyncio.run(has_ready(vhost, "headrace.delay.512s.normal", 1))


def test_a_request_prints_its_reply(vhost, tmp_path):
    save_files("guides/publishing.md", tmp_path)
    with worker_running("quotes:worker", tmp_path, vhost.env()):
        assert python(tmp_path, "ask.py", env=vhost.env()) == "{'cents': 1500}\n"
