"""From images and videos to the decoder's features, with what frozen weights compute cached by content."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vltrain.layers.dropout import DropoutKeys
from vltrain.models.batch import Grid, Media
from vltrain.models.model import Model
from vltrain.platform.chunks import fill_in_order
from vltrain.platform.transfer import Fetched, fetch, send

DEFAULT_CACHE_MB = 1024


def patches_per_pass(device: torch.device) -> int:
    """A CPU is fastest on what fits its caches; a GPU needs enough rows to fill it."""
    return 1024 if device.type in ("cpu", "meta") else 16384


class FeatureCache:
    """Host memory, least recently used out first. One cache belongs to one set of frozen weights."""

    def __init__(self, megabytes: float = DEFAULT_CACHE_MB) -> None:
        self.capacity = int(megabytes * 2**20)
        self.bytes = self.hits = 0
        self._entries: OrderedDict[str, tuple[int, Fetched]] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def get(self, key: str, device: torch.device | None = None) -> Tensor | None:
        """On the host, or without any wait on the `device` that computed them."""
        with self._lock:
            if key not in self._entries:
                return None
            self.hits += 1
            self._entries.move_to_end(key)
            _, fetched = self._entries[key]
        return fetched() if device is None else fetched.to(device)

    def put(self, key: str, features: Tensor, copy: bool = True) -> None:
        """A device's features come over in the background, since a forward pass must not wait for them."""
        size = 1 << (features.nbytes - 1).bit_length() if features.is_cuda else features.nbytes  # as it is pinned
        if size > self.capacity or key in self._entries:
            return
        fetched = fetch(features.clone() if copy and features.is_cpu else features)
        with self._lock:
            self._entries[key] = size, fetched
            self.bytes += size
            while self.bytes > self.capacity:
                self.bytes -= self._entries.popitem(last=False)[1][0]

    def forget(self, keys: Sequence[str]) -> None:
        with self._lock:
            self.bytes -= sum(self._entries.pop(key)[0] for key in set(keys) & self._entries.keys())

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.bytes = 0

    def supply(self, item: Media) -> bool:
        """Give it its features to keep, if they are known, in place of its pixels."""
        if not item.encoded and (features := self.get(item.key)) is not None:
            item.values, item.encoded = features, True
        return item.encoded

    def preload(self, media: Sequence[Media]) -> None:
        """Decode, on the caller's thread, whatever isn't cached. What is evicted meanwhile decodes later."""
        for item in media:
            if item.key not in self:
                item.load()


class MediaEncoder:
    """Runs the tower and then the connector. The first `frozen_stages` of them keep no activations and are cached."""

    def __init__(self, model: Model, cache: FeatureCache, frozen_stages: int = 2, recompute: int = 0) -> None:
        self.model, self.cache, self.frozen_stages, self.recompute = model, cache, frozen_stages, recompute
        self.patches = 0  # that the tower has run so far
        self.device, self.dtype = model.decoder.norm.weight.device, model.decoder.norm.weight.dtype

    def __call__(self, media: Sequence[Media], dropout_seed: str | None = None) -> Tensor | None:
        """The media's features, end to end. An image's dropout goes by its content, since records may share it."""
        tower = self.model.config.tower
        if tower and not media and self.frozen_stages < 2:
            # ZeRO needs every rank to use the same parameters in the same order, with or without images.
            blank = np.zeros((tower.merge**2, math.prod(tower.patch_shape)), np.float32)
            media = [Media("blank", ((tower.merge, tower.merge),), 0, blank)]
        if not media:
            return None
        x = self._frozen(media) if self.frozen_stages else torch.cat([self._values(item) for item in media])
        dropout = None
        if dropout_seed and self.frozen_stages < 2:
            patches = [sum(map(math.prod, item.grids)) for item in media]
            dropout = DropoutKeys.of(dropout_seed, [item.key for item in media], patches, self.device)
        return self._run(x, [grid for item in media for grid in item.grids], range(self.frozen_stages, 2), dropout)

    def _run(self, x: Tensor, grids: Sequence[Grid], stages: range, dropout: DropoutKeys | None = None) -> Tensor:
        if 0 in stages:
            self.patches += len(x)
            x = self.model.tower(x, grids, self.recompute, dropout)
        return self.model.connector(x, grids, dropout) if 1 in stages else x

    def _values(self, item: Media) -> Tensor:
        return send(item.load(), self.device, self.dtype)

    @torch.no_grad()
    def _frozen(self, media: Sequence[Media]) -> Tensor:
        found: dict[str, Tensor] = {}
        missing = []
        for item in media:
            known = self._values(item) if item.encoded else self.cache.get(item.key, self.device)
            if known is None:
                missing.append(item)
            else:
                found[item.key] = known
        for item, features in zip(missing, self.compute(missing, self.device), strict=True):
            found[item.key] = features
            self.cache.put(item.key, features)
        return torch.cat([found[item.key] for item in media])

    def compute(self, media: Sequence[Media], target: torch.device) -> Sequence[Tensor]:
        """Each one's output of the frozen stages, past the cache. Only one pass at a time need fit the device."""
        if not media:
            return []
        grids = [grid for item in media for grid in item.grids]
        views = [
            view for item in media for view in torch.as_tensor(item.load()).split(list(map(math.prod, item.grids)))
        ]
        outputs = []
        for group in fill_in_order([len(view) for view in views], patches_per_pass(self.device)):
            patches = torch.cat([send(view, self.device, self.dtype) for view in views[group]])
            outputs.append(self._run(patches, grids[group], range(self.frozen_stages)).to(target))
        sizes = [item.tokens if self.frozen_stages == 2 else len(item.load()) for item in media]
        return torch.cat(outputs).split(sizes)
