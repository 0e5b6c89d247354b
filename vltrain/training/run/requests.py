"""What may ask a run to save or stop: a signal, its time limit, or a callback."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from vltrain.training.callbacks import Callback
from vltrain.training.run.user_callbacks import UserCallback

PATIENCE, TIME_LIMIT = "eval.patience", "train.max_hours"


class Requests(NamedTuple):
    signal: int | None
    is_late: bool
    save: bool
    stop: str | None  # who asks
    failure: str | None

    @classmethod
    def of(cls, callbacks: Sequence[Callback], signal: int | None, is_late: bool) -> Self:
        """This rank's. A request to save holds for one step."""
        own = [each for each in callbacks if isinstance(each, UserCallback)]
        save = any(each.save_requested for each in own)
        for each in own:
            each.save_requested = False
        stop = next((f"the callback {each.name}" for each in own if each.stop_requested), None)
        return cls(signal, is_late, save, stop, next((each.failure for each in own if each.failure), None))

    @classmethod
    def joined(cls, ranks: Sequence[Self]) -> Self:
        """What any of them asks, all do."""
        return cls._make(next(filter(None, values), values[0]) for values in zip(*ranks, strict=True))
