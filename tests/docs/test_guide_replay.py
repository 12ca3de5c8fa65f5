import json
import shlex

from tests.support.pages import blocks

PAGE = "guides/replay.md"


def test_the_page_s_own_bodies_are_sent_in_turn(headrace, vhost, tmp_path):
    lines = blocks(PAGE, "json")[0]
    (tmp_path / "orders.jsonl").write_text(lines)
    done = headrace(*shlex.split(blocks(PAGE, "console")[1])[2:], "--json", env=vhost.env())
    assert json.loads(done.stdout)["confirmed"] == 150
    request = {"count": 3, "ackmode": "ack_requeue_false", "encoding": "auto"}
    first, second = lines.splitlines()
    stored = vhost.api("queues/{vhost}/orders/get", "POST", request)
    assert [message["payload"] for message in stored] == [first, second, first]
