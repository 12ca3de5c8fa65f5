"""The objects of a queue in measured mode."""

import json
from urllib.parse import urlsplit

import pytest

from tests.manifests.helpers import by_kind_and_name, container, generate, load, objects, only, run, tool

TOML = """
[queues."eu/orders #1"]
scaling = { mode = "measured", min_replicas = 0 }
[queues.plain]
"""


def triggers(found):
    return {
        each["name"]: each
        for (kind, name), scaled in found.items()
        if kind == "ScaledObject" and "orders" in name
        for each in scaled["spec"]["triggers"]
    }


def written(folder):
    kinds = ("Deployment", "Service", "ScaledObject")
    return {(kind, each["metadata"]["name"]): each for kind in kinds for each in objects(folder, kind)}


def assert_keda_reaches_the_scaler(found, namespace):
    assert list(triggers(found)) == ["measured", "backlog", "suspects"]
    url = urlsplit(triggers(found)["measured"]["metadata"]["url"])
    name, *rest = url.hostname.split(".")
    service, deployment = found["Service", name]["spec"], found["Deployment", name]
    assert (rest, url.path) == ([namespace, "svc"], "/scale/eu%2Forders%20%231")
    assert service["selector"].items() <= deployment["spec"]["template"]["metadata"]["labels"].items()
    assert url.port == service["ports"][0]["port"] == container(deployment)["ports"][0]["containerPort"]
    assert container(deployment)["args"] == ["scaler", "--queue=eu/orders #1"]
    assert deployment["spec"]["replicas"] == 2


def test_keda_is_sent_to_the_scalers_service_and_the_backlog_is_only_a_safety_net(tmp_path):
    out = generate(tmp_path, TOML, "--namespace", "shop")
    assert_keda_reaches_the_scaler(written(out), "shop")
    config = ["--config", tmp_path / "headrace.toml"]
    explained = json.loads(run("explain", "--json", *config).output)["queues"]
    target = int(triggers(written(out))["backlog"]["metadata"]["value"])
    assert target == explained["eu/orders #1"]["depth_target"] > 100 * explained["plain"]["depth_target"]
    assert run("check", "--strict", out, *config).exit_code == 0


@pytest.mark.slow
def test_a_chart_sends_keda_to_the_namespace_of_the_release(tmp_path):
    chart = generate(tmp_path, TOML, "--helm")
    assert_keda_reaches_the_scaler(by_kind_and_name(tool("helm", "template", chart, "-n", "eu")), "eu")


def test_a_queue_called_scaler_keeps_its_name(tmp_path):
    found = written(generate(tmp_path, f"{TOML}[queues.scaler]"))
    assert_keda_reaches_the_scaler(found, "default")
    assert container(found["Deployment", "headrace-scaler"])["args"][0] == "run"


def test_a_plain_hpa_reads_the_scalers_gauge(tmp_path):
    out = generate(tmp_path, TOML, "--autoscaler", "hpa", "--queue", "eu/orders #1")
    _, measured = (each["external"] for each in only(out, "HorizontalPodAutoscaler")["spec"]["metrics"])
    rules = load(out / "prometheus-adapter.values.yaml")[0]["rules"]["external"]
    (query,) = (rule["metricsQuery"] for rule in rules if rule["name"]["as"] == measured["metric"]["name"])
    assert query == 'max(headrace_scaler_replicas{queue="eu/orders #1"})'
    assert measured["target"] == {"type": "AverageValue", "averageValue": "1"}


def test_there_is_no_scaler_for_queues_in_fixed_mode(tmp_path):
    assert not objects(generate(tmp_path, TOML, "--queue", "plain"), "Service")
