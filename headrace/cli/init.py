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


@click.command("init")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
def command(folder: Path) -> None:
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
            (folder / name).write_bytes((files("headrace.cli") / "starter" / f"{name}.txt").read_bytes())
    except OSError as error:
        raise ConfigError(f"{error.filename}: cannot write it: {error.strerror}.") from None
    click.echo(f"Wrote {', '.join(_FILES)}.")
    if folder != Path():
        click.echo(f"\nGo there:\n  cd {printable(shlex.quote(str(folder)))}")
    click.echo(_NEXT)
