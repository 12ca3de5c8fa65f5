"""Putting a task's name and id on what it logs, and sending Celery's logging signals."""

import logging
from copy import copy
from typing import Any

from celery import signals
from celery._state import get_current_worker_task


class TaskFormatter(logging.Formatter):
    """Wraps the formatter of `headrace run`."""

    def __init__(self, inner: logging.Formatter) -> None:
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        if task := get_current_worker_task():
            record, name, id = copy(record), task.name, task.request.id
            vars(record).update(task_name=name, task_id=id)
            if record.name == "celery.app.trace":
                vars(record).pop("data", None)  # it has the task's arguments, which Celery does not print
            else:
                record.msg, record.args = f"{name}[{id}]: {record.getMessage()}", ()
        return self._inner.format(record)


def set_up(app: Any) -> None:
    root = logging.getLogger()
    for handler in root.handlers:
        if type(handler.formatter).__module__.startswith("headrace.") and handler.formatter:
            handler.setFormatter(TaskFormatter(handler.formatter))
    options = {"sender": None, "loglevel": root.level, "logfile": None, "colorize": False}
    worker, task = (
        {"format": each} for each in (app.conf.worker_log_format, app.conf.worker_task_log_format)
    )
    if not signals.setup_logging.send(**options, **worker):
        signals.after_setup_logger.send(logger=root, **options, **worker)
        signals.after_setup_task_logger.send(logger=logging.getLogger("celery.task"), **options, **task)
    logging.getLogger(
        "headrace"
    ).disabled = False  # `dictConfig` in a receiver turns every earlier logger off
