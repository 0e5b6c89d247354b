"""Tokens to text, one at a time."""

from collections.abc import Sequence

from vltrain.inputs.tokenizer import Vocabulary


class TextStream:
    """Holds back half a character, and text that may yet become a stop string."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], skip_special_tokens: bool, gap: str) -> None:
        self.stopped = False
        self._vocabulary, self._stops, self._skip = vocabulary, stops, skip_special_tokens
        self._gap = gap  # written by the template between prompt and answer, so not part of what was trained
        self._context: list[int] = []  # a decoder may treat a first token differently, so it is shown the one before
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int | None, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain."""
        self._pending += [] if token is None else [token]
        known = self._vocabulary.decode(self._context, self._skip)
        new = self._vocabulary.decode(self._context + self._pending, self._skip)[len(known) :]
        if not last and (not new or new.endswith("\ufffd")):
            return ""
        self._context, self._pending = self._pending, []
        text, self._gap = self._held + new.removeprefix(self._gap), ""
        if may_stop and (found := [text.index(stop) for stop in self._stops if stop in text]):
            self.stopped = True
            return text[: min(found)]
        certain = len(text)
        if not last:
            undecided = (
                start for start in range(len(text)) if any(stop[:-1].startswith(text[start:]) for stop in self._stops)
            )
            certain = next(undecided, certain)
        self._held = text[certain:]
        return text[:certain]
