"""From images and videos to the decoder's features, with what frozen weights compute cached by content."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vltrain.data.plan import fill_in_order
from vltrain.models.batch import Grid, Media
from vltrain.models.model import Model

DEFAULT_CACHE_MB = 1024
# A CPU is fastest on what fits its caches; a GPU needs enough rows to fill it.
PATCHES_PER_PASS = {"cpu": 1024, "cuda": 16384}


class FeatureCache:
    """Host memory, least recently used out first. One cache belongs to one set of frozen weights."""

    def __init__(self, megabytes: float = DEFAULT_CACHE_MB) -> None:
        self.capacity = int(megabytes * 2**20)
        self.bytes = self.hits = 0
        self._entries: OrderedDict[str, Tensor] = OrderedDict()

    def get(self, key: str) -> Tensor | None:
        if key not in self._entries:
            return None
        self.hits += 1
        self._entries.move_to_end(key)
        return self._entries[key]

    def put(self, key: str, features: Tensor) -> None:
        if features.nbytes > self.capacity:
            return
        self._entries[key] = features.to("cpu", copy=True)
        self.bytes += features.nbytes
        while self.bytes > self.capacity:
            self.bytes -= self._entries.popitem(last=False)[1].nbytes

    def preload(self, media: Sequence[Media]) -> None:
        """Decode, on the caller's thread, whatever isn't cached. What is evicted meanwhile decodes later."""
        for item in media:
            if item.key not in self._entries:
                item.load()


class MediaEncoder:
    """Runs the tower and then the connector. The first `frozen_stages` of them keep no activations and are cached."""

    def __init__(self, model: Model, cache: FeatureCache, frozen_stages: int = 2, recompute: bool = False) -> None:
        self.model, self.cache, self.frozen_stages, self.recompute = model, cache, frozen_stages, recompute
        self.device, self.dtype = model.decoder.norm.weight.device, model.decoder.norm.weight.dtype
        self._last: dict[str, Tensor] = {}  # a prefill may need the same image for several steps, cached or not

    def __call__(self, media: Sequence[Media]) -> Tensor | None:
        """The media's features, end to end."""
        tower = self.model.config.tower
        if tower and not media and self.frozen_stages < 2:
            # ZeRO needs every rank to use the same parameters in the same order, with or without images.
            blank = np.zeros((tower.merge**2, math.prod(tower.patch_shape)), np.float32)
            media = [Media("blank", ((tower.merge, tower.merge),), 0, blank)]
        if not media:
            return None
        x = self._frozen(media) if self.frozen_stages else torch.cat([self._values(item) for item in media])
        return self._run(x, [grid for item in media for grid in item.grids], range(self.frozen_stages, 2))

    def _run(self, x: Tensor, grids: Sequence[Grid], stages: range) -> Tensor:
        if 0 in stages:
            x = self.model.tower(x, grids, self.recompute and self.frozen_stages == 0)
        return self.model.connector(x, grids) if 1 in stages else x

    def _values(self, item: Media) -> Tensor:
        return torch.from_numpy(item.load()).to(self.device, self.dtype, non_blocking=True)

    @torch.no_grad()
    def _frozen(self, media: Sequence[Media]) -> Tensor:
        found: dict[str, Tensor] = {}
        missing = []
        for item in media:
            known = self._values(item) if item.encoded else self._last.get(item.key)
            known = self.cache.get(item.key) if known is None else known
            if known is None:
                missing.append(item)
            else:
                found[item.key] = known.to(self.device, non_blocking=True)
        for item, features in zip(missing, self._compute(missing), strict=True):
            found[item.key] = features
            self.cache.put(item.key, features)
        self._last = found
        return torch.cat([found[item.key] for item in media])

    def _compute(self, media: Sequence[Media]) -> Sequence[Tensor]:
        if not media:
            return []
        grids = [grid for item in media for grid in item.grids]
        views = [view for item in media for view in self._values(item).split([math.prod(grid) for grid in item.grids])]
        outputs = [
            self._run(torch.cat(views[group]), grids[group], range(self.frozen_stages))
            for group in fill_in_order([len(view) for view in views], PATCHES_PER_PASS[self.device.type])
        ]
        sizes = [item.tokens if self.frozen_stages == 2 else len(item.load()) for item in media]
        return torch.cat(outputs).split(sizes)
