"""Draft tokens from what followed an answer's last few tokens before, in the prompt or in the answer itself."""

from collections.abc import Iterable, Sequence
from itertools import cycle, islice

# A rejected draft token costs a row, so a longer match earns more. With the known token, each count fills a bucket.
_DRAFT_TOKENS_BY_MATCH = {3: 3, 6: 7, 12: 15}


class NgramProposer:
    """Tokens are kept as the characters of a string, whose search is far quicker than any in Python."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._text = "".join(map(chr, prompt))
        self._prompt_length = len(self._text)

    def propose(self, answer: Sequence[int]) -> list[int]:
        """`answer` must go on from the last call's."""
        self._text += "".join(map(chr, answer[len(self._text) - self._prompt_length :]))
        text, following, count = self._text, 0, 0
        for length, earned in _DRAFT_TOKENS_BY_MATCH.items():
            if (found := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            following, count = found + length, earned
        return list(map(ord, islice(cycle(text[following : following + count]), count)))  # a loop goes on as it went
