"""How often each expert is chosen, over all ranks."""

from functools import partial
from typing import Any

import numpy as np

from vltrain.engine.core.engine_core import Core
from vltrain.engine.loop import Loop
from vltrain.engine.worker.rank import Rank
from vltrain.engine.worker.ranks import Ranks
from vltrain.errors import UserError


class ExpertRecorder:
    """Each rank counts on its device, and only while the recorder is on."""

    def __init__(self, ranks: Ranks, core: Core, loop: Loop) -> None:
        self._ranks, self._loop, self._config = ranks, loop, ranks.first.runner.model.config
        self._counts = np.zeros((len(self._config.decoder.blocks), self._config.experts), np.int64)
        self._core, self._overlaps, self._speculates, self._is_on = core, core.overlaps, core.speculates, False

    def start(self) -> None:
        """From zero."""
        self._loop.call(partial(self._collect, True, clears=True))

    def stop(self) -> None:
        self._loop.call(partial(self._collect, False, clears=False))

    def dump(self) -> dict[str, Any]:
        """What was counted since the start or the last dump. A recording goes on."""
        counts, layers = self._loop.call(partial(self._collect, None, clears=True)), self._config.decoder.sparse_layers
        return {"layers": layers, "counts": counts[layers].tolist()}

    def _collect(self, is_on: bool | None, clears: bool) -> np.ndarray:
        if not self._config.experts:
            raise UserError("the model has no experts to record.")
        self._is_on = self._is_on if is_on is None else is_on
        # An overlapped step may run a token past an answer's end, and a draft may be rejected. Neither must count.
        self._core.overlaps = self._overlaps and not self._is_on
        self._core.speculates = self._speculates and not self._is_on
        stages = self._ranks.command(Rank.count_experts, self._is_on)
        counts = sum((own for own in stages if own is not None), self._counts)
        self._counts = np.zeros_like(counts) if clears else counts
        return counts
