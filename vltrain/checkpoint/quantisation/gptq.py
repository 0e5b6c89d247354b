"""GPTQ, as AutoGPTQ and GPTQModel store it."""

from typing import Any

import numpy as np
import torch

from vltrain.checkpoint.quantisation.codes import Codes, even_groups
from vltrain.checkpoint.quantisation.format import (
    Coded,
    Expected,
    Format,
    from_unsigned,
    group_size,
    stored_map,
    unpack_words,
    words_for,
)


class Gptq(Format):
    method, markers = "gptq", ("qweight",)

    def __init__(self, settings: dict[str, Any]) -> None:
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        self.require("checkpoint_format", "marlin" if settings.get("is_marlin_format") else layout, "gptq", "gptq_v2")
        self.require("bits", settings.get("bits"), 2, 3, 4, 8)
        # A rule that only leaves modules out shows in their tensors.
        self.require(
            "dynamic", [rule for rule in settings.get("dynamic") or () if not rule.startswith("-:")] or None, None
        )
        for key in ("adapter", "rotation"):
            self.require(key, settings.get(key) or None, None)
        self._bits, self._group = int(settings["bits"]), group_size(settings.get("group_size", 128))
        self._lowers_zeros, self._shuffles = layout == "gptq", bool(settings.get("desc_act")) and self._group > 0
        self.bits = max(4, self._bits) + (40 / self._group if self._group > 0 else 0)

    def tensors(self, coded: Coded) -> dict[str, Expected]:
        groups = -(-coded.columns // (self._group or coded.columns))
        return {
            "qweight": Expected((words_for(coded.columns, self._bits), coded.rows), ["I32"]),
            "qzeros": Expected((groups, words_for(coded.rows, self._bits)), ["I32"]),
            "scales": Expected((groups, coded.rows)),
            "g_idx": Expected((coded.columns,), ["I32", "I64"], is_optional=not self._shuffles),
        }

    def read(self, coded: Coded) -> Codes:
        bits, scales, words = self._bits, coded.scales("scales").T, coded.read("qzeros")
        if self._lowers_zeros and bits != 3:  # 1 was taken from each, borrowing from its neighbour where it was 0
            ones = np.uint32(sum(1 << shift for shift in range(0, 32, bits)))
            words = torch.from_numpy((words.numpy().view(np.uint32) + ones).view(np.int32))
        zeros = unpack_words(words, bits, coded.rows).T
        zeros = (zeros + 1) % 8 if self._lowers_zeros and bits == 3 else zeros
        has_map = coded.shape("g_idx") is not None
        maps = (
            stored_map(coded, "g_idx", scales.shape[1])
            if has_map
            else even_groups(coded.columns, self._group or coded.columns)
        )
        return from_unsigned(unpack_words(coded.read("qweight").T, bits, coded.columns), bits, scales, zeros, maps)
