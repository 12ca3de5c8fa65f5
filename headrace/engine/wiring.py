"""Matching parameters to the providers of their types, and putting the providers in order."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.core.errors import ConfigError
from headrace.core.message import Message
from headrace.engine.handler import Layer
from headrace.engine.signatures import (
    Parameter,
    Unresolved,
    caller,
    name_of,
    parameters_of,
    type_name,
    without_none,
)
from headrace.engine.steps import Step

MESSAGE = "message"
MESSAGES = "messages"


@dataclass(frozen=True)
class Providers:
    """The providers that one handler can use, each with the type that it gives. The first for a type counts.

    They are searched and not hashed, since an `Annotated` type may hold anything.
    """

    by_type: Sequence[tuple[Any, Layer]] = ()
    ambiguous: Mapping[Layer, Layer] = field(default_factory=dict)
    """Providers that cannot be used, each with another that has as good a claim to its type."""

    def find(self, parameter: Parameter) -> Layer | None:
        """A parameter with a default is left alone, unless the default is None."""
        if not parameter.is_required and parameter.default is not None:
            return None
        for wanted in (parameter.hint, without_none(parameter.hint)):
            if provider := next((layer for hint, layer in self.by_type if hint == wanted), None):
                if other := self.ambiguous.get(provider):
                    raise ConfigError(
                        f"{provider} and {name_of(other.function)} both give {type_name(wanted)}. "
                        "Remove one, or add a provider to the worker whose handler asks for it."
                    )
                return provider
        return self._named_by_depends(parameter)

    def missing(self, parameter: Parameter) -> str:
        """Why nothing gives `parameter`, and what to do."""
        if isinstance(parameter.hint, Unresolved):
            return f"{parameter.name}: {parameter.hint.remedy}"
        lack = f"there is no provider for `{parameter}`."
        for hint, layer in self.by_type:
            if _is_related(hint, without_none(parameter.hint)):
                return f"{lack} {layer} gives {type_name(hint)}, and the two annotations must be the same."
        return f"{lack} Add a function that returns it, with @worker.provide."

    def _named_by_depends(self, parameter: Parameter) -> Layer | None:
        """FastAPI's `Annotated[Session, Depends(session)]` fits if that very function is a provider."""
        named = [getattr(each, "dependency", None) for each in getattr(parameter.hint, "__metadata__", ())]
        for hint, layer in self.by_type:
            if layer.function in named:
                first = next(each for same, each in self.by_type if same == hint)
                return first if first.is_override else layer
        return None


class Wiring:
    """Collects the steps for one handler. A provider comes once, before the first step that asks for it.

    `steps` run for each message, and `shared` once for the worker. `known` providers have run already.
    """

    def __init__(self, providers: Providers, known: Sequence[Layer] = ()) -> None:
        self.steps: list[Step] = []
        self.shared: list[Step] = []
        self.layers = list(known)
        self._providers = providers

    def add(self, layer: Layer, askers: tuple[Layer, ...] = ()) -> None:
        """Add a middleware or a provider, after all that it depends on."""
        if layer in askers:
            circle = " -> ".join(name_of(each.function) for each in (*askers[askers.index(layer) :], layer))
            raise ConfigError(f"Providers depend on each other in a cycle: {circle}.")
        if layer in self.layers:
            return
        parameters = parameters_of(layer.function)
        keys = {each.name: key for each in parameters if (key := self._key(layer, each, askers)) is not None}
        call = caller(layer.opener, parameters, keys)
        step = Step(str(layer), layer, call, layer.is_async, layer.yields, layer.role == "Middleware")
        (self.shared if layer.scope == "worker" else self.steps).append(step)
        self.layers.append(layer)

    def _key(self, layer: Layer, parameter: Parameter, askers: tuple[Layer, ...]) -> Hashable | None:
        provider = self._providers.find(parameter)
        own = MESSAGE if parameter.hint is Message else MESSAGES if parameter.hint == list[Message] else None
        if layer.scope == "worker" and (own or (provider and provider.scope != "worker")):
            raise ConfigError(
                f'{layer} has scope="worker", so it cannot take {parameter}, which is new for each message.'
            )
        if own:
            return own
        if provider:
            self.add(provider, (*askers, layer))
        elif parameter.is_required:
            raise ConfigError(f"{layer}: {self._providers.missing(parameter)}")
        return provider


def _is_related(given: Any, wanted: Any) -> bool:
    """Whether they differ only as a subclass, a type argument or `Annotated` makes them."""
    first, second = _class_of(given), _class_of(wanted)
    return first is not None and second in first.__mro__


def _class_of(hint: Any) -> type | None:
    while not isinstance(hint, type) and hasattr(hint, "__origin__"):
        hint = hint.__origin__
    return hint if isinstance(hint, type) else None
