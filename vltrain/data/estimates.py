"""Lengths of plain text records without the template, which would take most of a large dataset's start."""

from collections.abc import Hashable
from typing import NamedTuple

from vltrain.data.items import Item, ItemReader, Parsed

EXACT_RECORDS = 5000
_TOKENS_AT_A_SEAM = 4  # where a turn's text meets the template's, it may be split otherwise than alone


class Size(NamedTuple):
    tokens: int
    targets: int


class Estimates:
    """Learns from the first records. It then vouches for one that has the turns of one of those, and is sure to fit.

    A length only spreads the work and plans the memory. Each record is encoded exactly when its step comes.
    """

    def __init__(self, reader: ItemReader) -> None:
        self._reader, self._measured, self._bytes, self._tokens = reader, 0, 1, 1
        self._framing: dict[Hashable, int] = {}  # the template's tokens, by the turns' roles

    def learn(self, parsed: Parsed, item: Item) -> None:
        self._measured += 1
        if (form := _form(parsed)) and not item.was_cut and (form not in self._framing or self._measured % 8 == 0):
            texts = [turn.text for turn in parsed.conversations[0]]
            tokens = sum(self._reader.pipeline.vocabulary.counts(texts))
            self._framing[form] = max(self._framing.get(form, 0), len(item.sequences[0]) - tokens)
            self._bytes, self._tokens = self._bytes + sum(len(text.encode()) for text in texts), self._tokens + tokens

    def guess(self, parsed: Parsed) -> Size | None:
        if self._measured < EXACT_RECORDS or (framing := self._framing.get(_form(parsed))) is None:
            return None
        spec = self._reader.spec
        tokens, targets, per_byte = 0.0, 0.0, self._tokens / self._bytes
        for number, turns in enumerate(parsed.conversations):
            room = self._reader.max_length - framing - 2 * _TOKENS_AT_A_SEAM * len(turns)
            sizes = [len(turn.text.encode()) for turn in turns]
            counts = [size * per_byte for size in sizes]
            if sum(sizes) > room:  # a token has at least one byte
                counts = list(self._reader.pipeline.vocabulary.counts([turn.text for turn in turns]))
                if sum(counts) > room:
                    return None
            tokens += sum(counts[parsed.shared_turns :]) if number else framing + sum(counts)
            trained = [count + 1 for count, turn in zip(counts, turns, strict=True) if spec.is_trained(turn)]
            targets += 1 if spec.is_scored else sum(trained)
        return Size(round(tokens), round(targets))


def _form(parsed: Parsed) -> Hashable:
    """None unless it is all text, with nothing else for the template, and a pair's answers differ."""
    forms = set()
    for turns in parsed.conversations:
        if any(turn.fields or turn.tools or len(turn.parts) != 1 or type(turn.parts[0]) is not str for turn in turns):
            return None
        forms.add(tuple((turn.role, turn.trained) for turn in turns))
    answers = {turns[-1].text.strip() for turns in parsed.conversations}
    return forms.pop() if len(forms) == 1 and len(answers) == len(parsed.conversations) else None
