"""The keys by which the prefix cache finds blocks. Each covers all tokens, positions and media so far."""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from vltrain.engine.core.block_pool import BLOCK_TOKENS
from vltrain.inputs.encoded import Span
from vltrain.models.batch import Media

_START = attrgetter("start")


def hash_blocks(
    previous: bytes,
    tokens: np.ndarray,
    positions: np.ndarray,
    spans: Sequence[Span],
    media: Sequence[Media],
    offset: int = 0,
) -> list[bytes]:
    """A key for each whole block of `tokens`, which begin `offset` into their sequence, after the key `previous`."""
    by_token = np.vstack([tokens, positions], dtype=np.int64).T
    keys = []
    for start in range(0, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        stop = start + BLOCK_TOKENS
        key = hashlib.sha256(previous + by_token[start:stop].tobytes())
        first, last = bisect_left(spans, offset + start, key=_START), bisect_left(spans, offset + stop, key=_START)
        for span in spans[first:last]:
            key.update(f"{media[span.media].key}:{span.offset}:{span.start}:{span.length}".encode())
        previous = key.digest()
        keys.append(previous)
    return keys
