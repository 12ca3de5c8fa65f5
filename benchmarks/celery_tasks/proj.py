"""The app that every worker runs. Its task does nothing, so what is measured is the worker."""

import os
from pathlib import Path

from celery import Celery

app = Celery("proj", broker=os.environ["BROKER"])
app.conf.update(task_ignore_result=True, worker_enable_remote_control=False)


@app.task(name="work")
def work(order: dict[str, object], mark: str | None = None) -> None:
    if mark:
        Path(mark).touch()
