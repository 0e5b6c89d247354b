"""AWQ, in AutoAWQ's GEMM layout."""

from typing import Any

from torch import Tensor

from vltrain.checkpoint.quantisation.codes import Codes, even_groups
from vltrain.checkpoint.quantisation.format import (
    Coded,
    Expected,
    Format,
    from_unsigned,
    group_size,
    unpack_words,
    words_for,
)

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs in their word


class Awq(Format):
    method, markers = "awq", ("qweight",)

    def __init__(self, settings: dict[str, Any]) -> None:
        self.require("version", str(settings.get("version") or settings.get("format") or "gemm").lower(), "gemm")
        self.require("bits", settings.get("bits", 4), 4)
        self.require("zero_point", settings.get("zero_point", True), True)
        self._group = group_size(settings.get("group_size", 128))
        self.bits = 4 + (40 / self._group if self._group > 0 else 0)

    def tensors(self, coded: Coded) -> dict[str, Expected]:
        groups, words = -(-coded.columns // (self._group or coded.columns)), words_for(coded.rows, 4)
        return {
            "qweight": Expected((coded.columns, words), ["I32"]),
            "qzeros": Expected((groups, words), ["I32"]),
            "scales": Expected((groups, coded.rows)),
        }

    def read(self, coded: Coded) -> Codes:
        def unpacked(leaf: str) -> Tensor:
            fields = unpack_words(words := coded.read(leaf), 4, 8 * words.shape[1])
            return fields.unflatten(1, (-1, 8))[..., _PLACES].flatten(1)[:, : coded.rows].T

        maps = even_groups(coded.columns, self._group or coded.columns)
        return from_unsigned(unpacked("qweight"), 4, coded.scales("scales").T, unpacked("qzeros"), maps)
