"""Metrics by task. Only a name that the app has registered becomes a label."""

from prometheus_client import Counter

UNKNOWN = "unknown"

TASKS = Counter("headrace_tasks", "Celery tasks, by the state they ended in.", ["queue", "task", "state"])
TASK_SECONDS = Counter("headrace_task_seconds", "Time spent running them.", ["queue", "task"])
