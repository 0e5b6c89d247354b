"""One answer in the making. All of its state lives here, none on the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from vltrain.data.packing import Segment
from vltrain.engine.options import Sampling
from vltrain.engine.outputs import Answer
from vltrain.engine.text_stream import TextStream
from vltrain.inputs.encoded import Encoded
from vltrain.models.batch import Media

Listener = Callable[[Answer | BaseException], None]


@dataclass(eq=False)
class Request:
    prompt: Encoded
    media: Sequence[Media]
    sampling: Sampling
    max_tokens: int
    stop_ids: frozenset[int]
    text: TextStream
    generator: torch.Generator
    listener: Listener
    output: list[int] = field(default_factory=list)
    cached: int = 0  # tokens whose keys and values are in the pool
    blocks: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def next_segment(self, count: int) -> Segment:
        """The next `count` tokens that aren't cached. After a preemption they may include generated ones."""
        prompt, start, stop = self.prompt, self.cached, self.cached + count
        generated = np.arange(max(start, len(prompt)), stop) - len(prompt)
        tokens = np.concatenate([prompt.tokens[start:stop], np.array([self.output[i] for i in generated], np.int64)])
        later_positions = np.broadcast_to(prompt.positions.max() + 1 + generated, (3, len(generated)))
        positions = np.concatenate([prompt.positions[:, start:stop], later_positions], axis=1)
        rows = np.array([count - 1] if stop == self.length else [], np.int64)
        if start >= prompt.media_end:
            return Segment(tokens, positions, rows, start)
        return Segment(tokens, positions, rows, start, prompt.spans, self.media)
