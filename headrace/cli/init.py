"""`headrace init`: a starter project."""

import os
import shlex
from importlib.resources import files
from pathlib import Path

import click

from headrace.core.errors import ConfigError
from headrace.core.text import printable

_FILES = ("app.py", "headrace.toml", "test_app.py")
_NEXT = """
Then, each in a terminal of its own:
  headrace broker
  headrace run app:worker
  headrace replay spike --queue orders --compress 10

The test needs no broker:
  pip install pytest && pytest"""
_NEXT_WITHOUT_BROKER = """
Then, with the `postgres` extra installed:
  export HEADRACE_JOBS__URL=postgresql://user:password@localhost/shop
  headrace jobs migrate
  headrace jobs enqueue orders '{"id": 1, "amount": 250}'
  headrace run app:worker

The test needs no database:
  pip install pytest && pytest"""
# The lines of the starter's config that differ with no broker.
_WITHOUT_BROKER = {
    "broker.url is HEADRACE_BROKER__URL": "jobs.url is HEADRACE_JOBS__URL",
    '[broker]\n# url = "amqp://guest:guest@localhost/"': '[jobs]\n# url = "postgresql://localhost/shop"',
    "[queues.orders]\n": '[queues.orders]\nsource = "postgres"                  # or "rabbitmq", later\n',
}


@click.command("init")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option(
    "--source",
    type=click.Choice(["rabbitmq", "postgres"], case_sensitive=False),
    default="rabbitmq",
    show_default=True,
    help="postgres needs no broker: the worker takes jobs straight from the database.",
)
def command(folder: Path, source: str) -> None:
    """Write a starter worker, config and test into FOLDER, or here. It never overwrites a file.

    \b
    Example:
      headrace init shop
    """
    if taken := [str(folder / name) for name in _FILES if os.path.lexists(folder / name)]:
        raise ConfigError(f"{', '.join(taken)}: already there, so nothing was written. Name a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            text = (files("headrace.cli") / "starter" / f"{name}.txt").read_text("utf-8")
            for usual, instead in _WITHOUT_BROKER.items() if source == "postgres" else ():
                text = text.replace(usual, instead)
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"{error.filename}: cannot write it: {error.strerror}.") from None
    click.echo(f"Wrote {', '.join(_FILES)}.")
    if folder != Path():
        click.echo(f"\nGo there:\n  cd {printable(shlex.quote(str(folder)))}")
    click.echo(_NEXT_WITHOUT_BROKER if source == "postgres" else _NEXT)
