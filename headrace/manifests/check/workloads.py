"""The traps between an autoscaler and what it scales, and in the broker beside them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from headrace.core.errors import did_you_mean
from headrace.manifests.check.findings import Finding, error, has_password, quoted, warning
from headrace.manifests.check.hpa import external_metrics
from headrace.manifests.check.inventory import (
    Inventory,
    containers,
    folder,
    identity,
    may_meet,
    name,
    namespace,
    target_name,
)
from headrace.manifests.check.nodes import Node

_MOST_COMPARED = 100


def check_replicas(scalers: list[Node], inventory: Inventory) -> Iterator[Finding]:
    targets = set(map(target_name, scalers))
    patches = [patch for patch in inventory.patches if identity(patch) in targets]
    for workload in (*map(inventory.target, scalers), *patches):
        is_live = workload["metadata"]["resourceVersion"]  # read from a cluster, where it is always set
        if workload["spec"]["replicas"] and not is_live:
            yield warning(
                workload["spec"]["replicas"],
                "replicas-set",
                f"{quoted(name(workload))} sets replicas, and has an autoscaler.",
                "Every apply resets the count, also in the middle of a burst.",
                "Remove replicas.",
            )


def check_consumer(workload: Node) -> Iterator[Finding]:
    for container in containers(workload):
        stop = container["lifecycle"]["preStop"]
        command = " ".join(word.text for word in stop["exec"]["command"])
        if stop["sleep"] or re.fullmatch(r"(\S*sh -c )?\S*sleep \S+", command.strip()):
            yield warning(
                stop,
                "prestop-sleep",
                "preStop only sleeps.",
                "That is for load balancers. A consumer keeps taking work, and has less time to drain.",
                "Remove it, unless the pod also serves requests.",
            )
        for variable in container["env"]:
            if variable["value"].text.startswith(("amqp", "http")) and has_password(variable["value"].text):
                yield error(
                    variable["value"],
                    "inline-credentials",
                    f"{quoted(variable['name'].text)} holds a password.",
                    "Anyone who can read the manifest or the pod has it.",
                    "Use valueFrom.secretKeyRef, and change the password.",
                )


def check_rivals(scalers: list[Node]) -> Iterator[Finding]:
    by_target: dict[tuple[str, str], dict[tuple[str, ...], Node]] = defaultdict(dict)
    for scaler in scalers:
        earlier = by_target[target_name(scaler)]
        if first := next((other for other in earlier.values() if _are_rivals(other, scaler)), None):
            yield (error if _applied_together(first, scaler) else warning)(
                scaler["spec"]["scaleTargetRef"],
                "two-autoscalers",
                f"{quoted(target_name(scaler)[1])} is already scaled by {first['kind'].text} "
                f"{quoted(name(first))} ({first.file}:{first.line}).",
                "KEDA refuses a second autoscaler on one target, and two plain HPAs both stop working.",
                "Keep one, with all the triggers in it.",
            )
        earlier.setdefault((scaler["kind"].text, namespace(scaler), name(scaler)), scaler)


def check_targets(scalers: list[Node], inventory: Inventory) -> Iterator[Finding]:
    """A target may be in other files, so only one that is nearly named like an unscaled workload is noted."""
    targets = set(map(target_name, scalers))
    workloads = inventory.of_kind(*{kind for kind, _ in targets})
    unscaled = [name(each)[:255] for each in workloads if identity(each) not in targets]
    for scaler in islice((each for each in scalers if not inventory.target(each)), _MOST_COMPARED):
        wanted = scaler["spec"]["scaleTargetRef"]["name"]
        if nearest := did_you_mean(wanted.text[:255], unscaled[:_MOST_COMPARED]).strip():
            problem = f"The target {quoted(wanted.text)} is not in these files."
            yield warning(
                wanted, "missing-target", problem, "Unless it is elsewhere, nothing scales.", nearest
            )


def check_metrics_api(scalers: list[Node]) -> Iterator[Finding]:
    with_keda = {folder(scaler) for scaler in scalers if scaler["kind"].text == "ScaledObject"}
    for scaler in scalers:
        if external_metrics(scaler) and folder(scaler) in with_keda:
            yield warning(
                scaler["spec"]["metrics"],
                "two-metrics-servers",
                "This HPA reads external metrics, and KEDA is used beside it.",
                "A cluster has one external metrics server. Where it is KEDA, this HPA gets no values.",
                "Make this a ScaledObject too.",
            )


def check_cluster(cluster: Node) -> Iterator[Finding]:
    nodes = cluster["spec"]["replicas"].number(1)
    if nodes and nodes % 2 == 0:
        yield warning(
            cluster["spec"]["replicas"],
            "even-cluster",
            f"The broker has {nodes:g} nodes.",
            f"Quorum queues need a majority, so it survives no more failures than {nodes - 1:g} would.",
            "Use 3 or 5.",
        )


def _are_rivals(one: Node, other: Node) -> bool:
    kinds = {one["kind"].text, other["kind"].text}
    if len(kinds) == 1:
        return name(one) != name(other) and may_meet(one, other)
    transfer = "scaledobject.keda.sh/transfer-hpa-ownership"
    adopted = any(scaler["metadata"]["annotations"][transfer].is_true for scaler in (one, other))
    return not adopted and may_meet(one, other)


def _applied_together(one: Node, other: Node) -> bool:
    """Two overlays of one base are alternatives, and so may be two namespaces of which one is unstated."""
    if namespace(one) != namespace(other):
        return one.file == other.file
    folders = {folder(one), folder(other)}
    return len(folders) == 1 or not all(any(Path(each).glob("[kK]ustomization*")) for each in folders)
