"""What handlers need in a Django project: Django set up, and database connections that still work.

A worker does this by itself wherever it finds Django in use, and never imports Django otherwise.
"""

import logging
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import TypeVar

log = logging.getLogger("headrace")

T = TypeVar("T")


def import_application(load: Callable[[], T]) -> T:
    """Call `load`, which imports the application, and set Django up if the application does not.

    The application gets the first try, since it may prepare its environment before its own set-up.
    """
    try:
        loaded = load()
    except Exception as error:
        if type(error).__name__ not in ("AppRegistryNotReady", "ImproperlyConfigured") or not _set_up():
            raise
        return load()
    try:
        _set_up()
    except Exception as error:  # the variable may be meant for another program of the same image
        log.warning("DJANGO_SETTINGS_MODULE is set, but Django cannot be set up: %r", error)
    return loaded


def _set_up() -> bool:
    """Whether there was anything to do."""
    if not os.environ.get("DJANGO_SETTINGS_MODULE") or not ("django" in sys.modules or find_spec("django")):
        return False
    import django
    from django.apps import apps

    if is_needed := not (apps.ready or apps.loading):
        django.setup()
    return is_needed
