"""A user's callbacks, whose faults must not cost the steps since the last checkpoint."""

import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from vltrain.errors import UserError, located
from vltrain.training.callbacks import Callback, Ending
from vltrain.training.distributed.stopping import Stopped
from vltrain.training.recipe.schema import Recipe
from vltrain.training.user_code import load_named

logger = logging.getLogger(__name__)

_EVENTS = ("on_step", "on_save", "on_evaluation", "on_end")


class UserCallback(Callback):
    """One that fails stops the run once its step is saved."""

    def __init__(self, given: Any) -> None:
        """A callback, or its class."""
        self.name = _checked_class(given).__name__
        self.failure: str | None = None
        self._ending = Ending(0)
        try:
            self._callback: Callback = given() if isinstance(given, type) else given
        except Exception as error:  # it is the user's code
            raise UserError(f"{self.name}() failed ({error!r}). It is made without arguments.") from error
        self._callback.save_requested = self._callback.stop_requested = False  # it may have stopped an earlier run

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        self._call("on_step", metrics)

    def on_save(self, checkpoint: Path) -> None:
        self._call("on_save", checkpoint)

    def on_evaluation(self, metrics: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> None:
        self._call("on_evaluation", metrics, records)

    def on_end(self, ending: Ending) -> None:
        """Of the loop. The user's is called by `finish`, when the export is there too."""
        self._ending = ending

    def finish(self, error: BaseException | None) -> None:
        self._call("on_end", self._ending.after(error))

    def _call(self, event: str, *arguments: Any) -> None:
        callback = self._callback
        try:
            getattr(callback, event)(*deepcopy(arguments))
        except Stopped:
            raise
        except (Exception, SystemExit) as error:  # it is the user's code
            logger.exception("%s.%s failed.", self.name, event)
            self.failure = self.failure or f"the callback {self.name}.{event} failed ({error!r})."
        self.save_requested |= callback.save_requested
        self.stop_requested |= callback.stop_requested
        callback.save_requested = False


def _checked_class(given: Any) -> type[Callback]:
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, Callback):
        name = getattr(given, "__name__", kind.__name__)
        raise UserError(f"{name} is no callback. Make it a subclass of vltrain.Callback.")
    for event in (name for name in dir(kind) if name.startswith("on_") and callable(getattr(kind, name))):
        method, where = inspect.getattr_static(kind, event), f"{kind.__name__}.{event}"
        if event not in _EVENTS:
            raise UserError(f"{where} would never be called. The events are {', '.join(_EVENTS)}.")
        if inspect.iscoroutinefunction(method):
            raise UserError(f"{where} would never be awaited. Define it without async.")
        arguments = list(inspect.signature(getattr(Callback, event)).parameters)
        try:
            if inspect.isfunction(method):
                inspect.signature(method).bind(*arguments)
        except TypeError:
            raise UserError(f"{where} must take ({', '.join(arguments)}). Correct it.") from None
    return kind


def callback_classes(recipe: Recipe) -> list[type[Callback]]:
    with located(recipe.where("callbacks")):
        return [_checked_class(load_named(spelling, "callback")[0]) for spelling in recipe.callbacks]


def user_callbacks(recipe: Recipe, given: Any) -> list[UserCallback]:
    """Those of the recipe, and then those that the caller has given: none, one or several."""
    listed = given if isinstance(given, Iterable) else [] if given is None else [given]
    return [UserCallback(each) for each in (*callback_classes(recipe), *listed)]
