"""--prometheus, against a real Prometheus that is given two days of history."""

import json
import struct
import time

import pytest

from headrace.core.errors import ConfigError, HeadraceError
from headrace.local import conda, http
from headrace.local.ports import HOST, free_port, is_listening
from headrace.local.process import Process
from headrace.operations.prometheus import Prometheus
from tests.manifests.helpers import run

pytestmark = pytest.mark.slow

DAY = 86_400
PUBLISHED = "rabbitmq_queue_exchange_messages_published_total"
ODD_NAME = "a b/c+d, e"
BURST = (DAY, DAY + 600)  # 500/s more than the usual 10/s


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def write(port, series):
    """Remote write: protobuf, in a snappy block that holds one literal."""
    body = b""
    for labels, points in series:
        pairs = (field(1, key.encode()) + field(2, value.encode()) for key, value in sorted(labels.items()))
        samples = (b"\x09" + struct.pack("<d", value) + b"\x10" + varint(at * 1000) for at, value in points)
        body += field(1, b"".join([*(field(1, pair) for pair in pairs), *(field(2, one) for one in samples)]))
    block = varint(len(body)) + b"\xfc" + struct.pack("<I", len(body) - 1) + body
    assert http.request(port, "/api/v1/write", "POST", block) == (204, "")


def orders_by(second):
    """The broker restarts after 36 hours."""
    total = 10 * second + 500 * (min(max(second, BURST[0]), BURST[1]) - BURST[0])
    return total if second < 1.5 * DAY else 10 * (second - 1.5 * DAY)


# A metric, its labels, its scrape interval, and its value after some seconds.
SERIES = [
    (PUBLISHED, {"queue": "orders", "vhost": "/"}, 5, orders_by),
    (PUBLISHED, {"queue": "orders", "vhost": "staging"}, 60, lambda second: 99 * second),
    (PUBLISHED, {"queue": ODD_NAME, "namespace": "a"}, 60, lambda second: second),
    (PUBLISHED, {"queue": ODD_NAME, "namespace": "b"}, 60, lambda second: 2 * second),
    ("headrace_handler_seconds_sum", {"queue": "orders"}, 60, lambda second: 2.5 * second),
    ("headrace_handler_seconds_count", {"queue": "orders"}, 60, lambda second: 10 * second),
    ("headrace_messages_total", {"queue": "mail", "outcome": "ack"}, 120, lambda second: 3 * second),
    ("headrace_messages_total", {"queue": "mail", "outcome": "retry"}, 120, lambda second: second),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    (folder / "prometheus.yml").write_text("{}")
    program = conda.install("prometheus=2.34") / "bin/prometheus"
    args = [program, f"--web.listen-address={HOST}:{port}", "--web.enable-remote-write-receiver"]
    with Process(args, log=folder / "log", cwd=folder) as process:
        process.wait_until(lambda: is_listening(port) and http.request(port, "/-/ready")[0] == 200)
        began = int(time.time()) - 2 * DAY
        for hour in range(0, 2 * DAY, 3600):
            write(
                port,
                [
                    (
                        {"__name__": name, **labels},
                        [(began + at, by(at)) for at in range(hour, hour + 3600, step)],
                    )
                    for name, labels, step, by in SERIES
                ],
            )
        yield f"http://{HOST}:{port}"


def simulate(url, *options):
    result = run("simulate", "--prometheus", url, "--capacity", "10000/s", "--json", *options)
    return json.loads(result.stdout)["messages"], result.stderr


def test_a_queues_traffic_and_handler_time_are_read_across_a_restart(url):
    messages, said = simulate(url, "--queue", "orders")
    assert messages == pytest.approx(10 * 2 * DAY + 500 * 600, rel=0.002)
    assert "a peak of 510/s" in said
    assert "A handler took 250ms" in said
    assert "Warning" not in said


def test_a_range_of_more_points_than_prometheus_allows_comes_whole(url):
    now = int(time.time())
    assert (
        http.request(int(url.split(":")[2]), "/api/v1/query_range?query=1&start=0&end=30000&step=1")[0] == 400
    )
    (points,) = Prometheus(url).over("vector(1)", now - 30_000, now, 1).values()
    assert [moment for moment, _ in points] == list(range(now - 30_000, now + 1))


def test_the_range_can_be_shortened_and_cut(url):
    assert simulate(url, "orders", "--last", "6h", "--until", "1h")[0] == pytest.approx(36_000, rel=0.01)
    first, last = (time.strftime("%FT%H:%M", time.gmtime(time.time() - hours * 3600)) for hours in (25, 23))
    assert simulate(url, "orders", "--from", first, "--until", last)[0] == pytest.approx(372_000, rel=0.01)


def test_queues_of_one_name_are_added_with_a_warning_or_picked_by_a_label(url):
    messages, said = simulate(url, ODD_NAME, "--last", "1d")
    assert (messages, "namespace=a; namespace=b" in said) == (pytest.approx(3 * DAY, rel=0.01), True)
    assert simulate(url, ODD_NAME, "--last", "1d", "--label", "namespace=b")[0] == pytest.approx(
        2 * DAY, rel=0.01
    )


def test_without_the_brokers_metrics_the_workers_are_asked(url):
    messages, said = simulate(url, "mail", "--last", "1d")
    assert messages == pytest.approx(3 * DAY, rel=0.01)
    assert "messages that workers finished" in said
    assert "the config's handler_time is used" in said


def test_a_plan_takes_the_configs_only_queue(url, tmp_path):
    (config := tmp_path / "headrace.toml").write_text('[queues.orders]\nhandler_time = "10ms"')
    result = run("plan", "--prometheus", url, "--last", "30m", "--config", config, "--json")
    assert json.loads(result.stdout)["queue"] == "orders"
    assert "A handler took 250ms" in result.stderr


def test_a_mistake_is_named_and_the_password_is_not(url):
    with pytest.raises(ConfigError, match="Did you mean 'orders'"):
        simulate(url, "order")
    with pytest.raises(ConfigError, match="Name it with --queue"):
        simulate(url)
    with pytest.raises(HeadraceError, match=r"^(?!.*hunter2).*answered 404"):
        simulate(url.replace("//", "//u:hunter2@") + "/wrong", "orders")
    with pytest.raises(ConfigError, match=r"^(?!.*hunter2).*takes a URL"):
        simulate("u:hunter2@localhost", "orders")
