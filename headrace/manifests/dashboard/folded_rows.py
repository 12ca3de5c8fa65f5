"""The rows for measured scaling, the event bus and jobs, which not everyone uses."""

from headrace.manifests.dashboard.queries import WORKERS, Panel, highest, rate

SCALER = (
    Panel(
        "Pods needed",
        "short",
        "The scaler's answer, beside the workers that it hears and those that consume without reporting.",
        {
            "{{queue}} needed": highest("headrace_scaler_replicas"),
            "{{queue}} {{state}}": highest("headrace_scaler_workers", "queue, state"),
        },
    ),
    Panel(
        "Measured handler time",
        "s",
        "The time behind the scaler's answer. It is the configured one until a worker has reported.",
        {
            "{{queue}} measured": highest("headrace_scaler_handler_seconds"),
            "{{queue}} configured": highest("headrace_configured_handler_seconds"),
        },
    ),
    Panel(
        "Saturated or blind",
        "short",
        "Saturated is 1 while more pods add no throughput. Blind is 1 while a scaler cannot read the queue.",
        {
            "{{queue}} saturated": highest("headrace_scaler_saturated"),
            "{{queue}} blind": highest("headrace_scaler_blind"),
        },
    ),
)

BUS = (
    Panel(
        "Events",
        "mps",
        "Events routed, those that matched no rule and were parked, and those that went to several targets.",
        {
            "{{queue}} in": rate("headrace_bus_events_total"),
            "{{queue}} unmatched": rate("headrace_bus_unmatched_total"),
            "{{queue}} several targets": rate("headrace_bus_multi_target_total"),
        },
    ),
    Panel(
        "Matches by rule",
        "mps",
        "A rule at zero is not needed, or its events have changed. A broad one multiplies deliveries.",
        {"{{rule}}": rate("headrace_bus_rule_matches_total", by="rule")},
    ),
    Panel(
        "Deliveries by target",
        "mps",
        "Copies that a target took, and copies held for one that is full or missing.",
        {
            "{{target}}": rate("headrace_bus_deliveries_total", by="target"),
            "{{target}} held": rate("headrace_bus_held_total", by="target"),
        },
    ),
)

JOBS = (
    Panel(
        "Jobs by state",
        "short",
        "Rows in PostgreSQL that are unfinished or failed, as the relays count them.",
        {
            "{{queue}} {{state}}": "max by (queue, state) "
            f'(headrace_jobs{{{WORKERS}, state!~"completed|cancelled"}})'
        },
    ),
    Panel(
        "Relay lag",
        "s",
        "The age of the oldest due job that is not yet in the broker.",
        {"{{queue}}": f"max by (queue) (headrace_jobs_relay_lag_seconds{{{WORKERS}}})"},
    ),
    Panel(
        "Jobs relayed",
        "mps",
        "Jobs handed to the broker, and jobs sent again because their message vanished.",
        {
            "{{queue}}": rate("headrace_jobs_relayed_total"),
            "{{queue}} vanished": rate("headrace_jobs_lost_total"),
        },
    ),
)

FOLDED_ROWS = {"Measured scaling": SCALER, "Event bus": BUS, "Jobs": JOBS}
