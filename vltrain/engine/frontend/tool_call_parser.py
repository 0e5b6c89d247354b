"""Finding tool calls in an answer as it is written."""

import json
import re
import uuid
from collections.abc import Collection

from vltrain.engine.frontend.detokenizer import undecided_from
from vltrain.engine.frontend.outputs import ToolCall
from vltrain.inputs.tools import CALL_END, CALL_START

_STRING_OR_END = re.compile(rf'"(?:[^"\\\n]|\\.)*+"?|{CALL_END}')


class ToolCallParser:
    """A call is given out once it is whole. What stands between the tags and is no call stays text."""

    def __init__(self, names: Collection[str], several: bool) -> None:
        self.count, self._names, self._several = 0, names, several
        self._held = ""

    @property
    def is_done(self) -> bool:
        return self.count > 0 and not self._several

    def add(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        """The text and the calls that are now certain. White space before a call, or after the last, is neither."""
        text, calls = "", []
        self._held += piece
        while not self.is_done:
            before, tag, after = self._held.partition(CALL_START)
            if not tag:
                certain = len(before) if last else undecided_from(before, [CALL_START])
                certain = certain if last and not self.count else len(before[:certain].rstrip())
                text, self._held = text + before[:certain], before[certain:]
                break
            text, self._held = text + before.rstrip(), self._held[len(before.rstrip()) :]
            if (end := _end_of_call(after)) is None and not last:
                break
            if call := self._call(after[:end]):
                calls.append(call)
                self.count += 1
                self._held = "" if end is None else after[end + len(CALL_END) :]
            else:
                text, self._held = text + self._held.removesuffix(after), after
        return text, calls

    def _call(self, body: str) -> ToolCall | None:
        try:
            call = json.loads(body)
            name, arguments = call["name"], call.get("arguments", {})
            if name in self._names and isinstance(arguments, dict):
                written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, written)
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return None


def _end_of_call(text: str) -> int | None:
    """Where the closing tag begins. One inside a JSON string doesn't count."""
    if CALL_END not in text:
        return None
    return next((found.start() for found in _STRING_OR_END.finditer(text) if found[0] == CALL_END), None)
