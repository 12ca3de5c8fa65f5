"""Bringing an exception back from a pool process, for the middleware and the log of the worker."""

import pickle
from contextlib import suppress
from dataclasses import replace

from headrace.core.outcomes import Failure
from headrace.engine.failures import exception_of, trace_of


class RemoteTraceback(Exception):
    """The traceback from the pool process, as text. It is the `__cause__` of the exception."""


def portable(failure: Failure) -> object:
    """Something that always pickles, and that unpickles as the failure, with its exception if it can."""
    error = exception_of(failure)
    forms = []
    # Many exceptions have a constructor that does not take their `args`, or hold what cannot be pickled.
    for form in (error, (type(error), error.args, vars(error)), (type(error), (failure.error,), {})):
        with suppress(Exception):
            forms.append(pickle.dumps(form))
    return _Packed(replace(failure, exception=None), forms, failure.trace or trace_of(error))


class _Packed:
    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[object, ...]:
        return _unpack, self._parts


def _unpack(failure: Failure, forms: list[bytes], trace: str) -> Failure:
    error = exception_of(failure)
    for form in forms:
        with suppress(BaseException):
            error = _load(form)
            break
    with suppress(Exception):  # a frozen dataclass refuses it
        error.__cause__ = RemoteTraceback(f"\n{trace}")
    return replace(failure, exception=error)


def _load(form: bytes) -> BaseException:
    loaded = pickle.loads(form)
    if isinstance(loaded, BaseException):
        return loaded
    kind, arguments, attributes = loaded
    error: BaseException = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error
