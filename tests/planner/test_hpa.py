import csv
import json
from pathlib import Path

import pytest

from headrace.core.errors import ConfigError
from headrace.planner import Hpa

# Each row is a sync of kube-controller-manager 1.34.3 against a scripted metric.
RECORDINGS = sorted((Path(__file__).parent / "recordings").glob("*.csv"))


def hpa(behavior=None, replicas=10, **more):
    settings = {"min_replicas": 1, "max_replicas": 200, "targets": [50]} | more
    return Hpa(behavior=behavior, replicas=replicas, **settings)


def follow(model, metrics):
    return [model.sync(15 * turn, [metric]) for turn, metric in enumerate(metrics)]


def policy(kind, value, period):
    return {"type": kind, "value": value, "periodSeconds": period}


@pytest.mark.parametrize("even_clock", [False, True])
@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.stem)
def test_the_model_matches_every_sync_of_the_real_controller(recording, even_clock):
    setup = json.loads(recording.with_suffix(".json").read_text())
    rows = list(csv.DictReader(recording.read_text().splitlines()))
    columns = [name for name in rows[0] if name.startswith("metric")]
    model = Hpa(
        min_replicas=setup["minReplicas"],
        max_replicas=setup["maxReplicas"],
        targets=[setup["target"]] * len(columns),
        behavior=setup["behavior"],
        replicas=setup["initialReplicas"],
    )
    answers = [
        model.sync(
            int(row["sync"]) * setup["syncPeriodSeconds"] if even_clock else float(row["t_s"]),
            [None if row[name] == "err" else float(row[name]) for name in columns],
        )
        for row in rows
    ]
    assert answers == [int(row["replicas_after"]) for row in rows]


def test_an_empty_behavior_is_not_the_same_as_none():
    assert follow(hpa({}, 3), [10_000, 0, 0]) == [7, 7, 7]
    assert follow(hpa(None, 3), [10_000, 0, 0]) == [6, 12, 24]


def test_a_window_for_scaling_up_ignores_a_short_spike():
    model = hpa({"scaleUp": {"stabilizationWindowSeconds": 30}})
    assert follow(model, [500, 900, 500, 900, 900]) == [10, 10, 10, 10, 18]


@pytest.mark.parametrize(("select", "expected"), [("Max", 15), ("Min", 12), ("Disabled", 10)])
def test_select_policy_picks_the_change(select, expected):
    up = {"selectPolicy": select, "policies": [policy("Pods", 2, 60), policy("Percent", 50, 60)]}
    assert follow(hpa({"scaleUp": up}), [5000, 5000]) == [expected] * 2


def test_pods_removed_within_a_period_may_be_added_again():
    behavior = {
        "scaleUp": {"policies": [policy("Pods", 2, 60)]},
        "scaleDown": {"stabilizationWindowSeconds": 0},
    }
    assert follow(hpa(behavior), [200, 5000]) == [4, 12]


def test_a_count_outside_the_range_is_corrected_without_a_metric_and_zero_is_left_alone():
    assert hpa(replicas=300).sync(0, [None]) == 200
    assert hpa(replicas=1, min_replicas=3).sync(0, [10_000]) == 3
    assert hpa(replicas=0).sync(0, [10_000]) == 0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: hpa({"scaleup": {}}), "behavior.scaleup: unknown key. Did you mean 'scaleUp'"),
        (lambda: hpa({"scaleUp": {"policies": [policy("Pod", 1, 15)]}}), r"policies\[0\].type"),
        (lambda: hpa(targets=[0]), "above 0"),
        (lambda: hpa(min_replicas=300), "min_replicas <= max_replicas"),
        (lambda: hpa().sync(0, [1, 2]), "1 targets, but got 2"),
        (lambda: hpa().sync(0, [float("nan")]), "or None if it failed"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()
