"""Finding the user's worker from MODULE:ATTR."""

import sys
import traceback
from importlib import import_module
from pathlib import Path

from headrace.core.errors import ConfigError, did_you_mean
from headrace.engine.django_support import import_application
from headrace.worker.worker import Worker


def load_worker(target: str) -> Worker:
    """Import from the working folder. `app.py` and `pkg/app.py` are taken for their modules."""
    name, _, attribute = target.partition(":")
    name = name.removeprefix("./").removesuffix(".py").replace("/", ".")
    attribute = attribute or "worker"
    if not all(name.split(".")):
        raise ConfigError(f"{target!r} is not MODULE:ATTR, such as app:worker, under the working folder.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = import_application(lambda: import_module(name))
    except ConfigError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            hint = did_you_mean(name, [path.stem for path in Path().glob("*.py")])
            raise ConfigError(f"No module {name!r} in {Path.cwd()} or on the Python path.{hint}") from None
        raise ConfigError(
            f"Importing {name!r} failed{_place(error)}: {type(error).__name__}: {error}"
        ) from None
    worker = getattr(module, attribute, None)
    if not isinstance(worker, Worker):
        found = [f"{name}:{key}" for key, value in vars(module).items() if isinstance(value, Worker)]
        remedy = f"Did you mean {' or '.join(found)}?" if found else "Add `worker = Worker()` to it."
        raise ConfigError(f"Module {name!r} has no Worker named {attribute!r}. {remedy}")
    return worker


def _place(error: Exception) -> str:
    """The last line of the user's own code on the way to the error."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
