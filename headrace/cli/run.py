"""`headrace run`: the worker."""

import os
from pathlib import Path

import click

from headrace.cli.logs import set_up_logging
from headrace.cli.options import config_option
from headrace.cli.serving import serve_worker
from headrace.config import Config, django_settings
from headrace.worker.loading import load_worker


@click.command("run")
@click.argument("target", metavar="MODULE:ATTR")
@click.option(
    "--queue", "queues", multiple=True, metavar="NAME", help="Consume only this queue. May be repeated."
)
@config_option
def command(target: str, queues: tuple[str, ...], config_path: Path | None) -> None:
    """Run a worker until SIGTERM or Ctrl-C, then finish what is running and exit.

    \b
    Example:
      headrace run app:worker --queue orders
    """
    config = Config.load(config_path)
    if config_path:
        # So that the application's own Config.load() and Publisher() read the same file.
        os.environ["HEADRACE_CONFIG"] = str(config_path.resolve())
    set_up_logging(config.log)
    worker = load_worker(target)
    if django_settings.table():  # known only now that the application is imported
        config = Config.load(config_path)
        set_up_logging(config.log)
    serve_worker(worker, config, queues)
