"""Checking one record, from its text and its media's headers."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from vltrain.data.estimates import Estimates
from vltrain.data.formats.folders import is_media
from vltrain.data.formats.streams import ABSENT, file_state, stamp
from vltrain.data.index import KEY_BYTES
from vltrain.data.items import ItemReader, Parsed, patches_of
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.inputs.conversation import Source, media_contents, sources


class Finding(NamedTuple):
    """It holds for any record with the same text in the same file, while its media keep their states."""

    states: Sequence[tuple[str, str]]  # by path; also of a bad record, since mending its image must be seen
    fault: str | None = None
    size: Sequence[int] = ()  # a `Size`
    is_estimated: bool = False
    was_cut: bool = False
    patches: int = 0
    media_tokens: int = 0
    has_video: bool = False
    has_thought: bool = False  # that is trained, and was given apart from the text
    stamps: Sequence[tuple[str, bytes]] = ()  # by path
    question: bytes = b""
    keys: bytes = b""  # records that share one are held out together
    shape: str = ""
    unused: Sequence[str] = ()
    label: Sequence[tuple[int, float]] = ()  # the outputs that are not 0

    @property
    def handling(self) -> int:
        """What an index counts of it, and its media may change."""
        return self.was_cut + 2 * self.is_estimated


def packed(value: Any) -> bytes:
    # A file's name need not be Unicode.
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass", buf_size=256))


def unpacked(content: bytes) -> Any:
    return msgpack.unpackb(content, use_list=False, unicode_errors="surrogatepass")


def are_unchanged(states: Sequence[tuple[str, str]]) -> bool:
    for path, state in states:  # noqa: SIM110 (quicker, for a million of them)
        if file_state(path) != state:
            return False
    return True


class Checker:
    def __init__(self, reader: ItemReader, decodes: bool) -> None:
        self._reader, self._decodes, self._estimates = reader, decodes, Estimates(reader)

    def check(self, record: Record, may_estimate: bool) -> Finding:
        states: dict[str, str] = {}

        def watch(media: Sequence[Source]) -> None:
            states.update((str(path), file_state(path)) for path in media_contents(media) if isinstance(path, Path))

        try:
            parsed = self._reader.parse(record, watch)
            found = self._measure(parsed, may_estimate, record.reading.system)
        except UserError as error:
            # An absent file may turn up under a longer name, with its suffix.
            folders = [
                str(Path(path).parent) for path, state in states.items() if state == ABSENT and not is_media(path)
            ]
            return Finding([*states.items(), *((each, file_state(each)) for each in folders)], str(error))
        outputs = np.flatnonzero(parsed.label).tolist() if len(parsed.label) else ()
        label = [(output, float(parsed.label[output])) for output in outputs]
        unread = self._reader.pipeline.format.template.unread(parsed.conversations[0][0].variables)
        unused = [*record.unused(), *(f"chat_template_kwargs.{name}" for name in unread)]
        turns = (turn for own in parsed.conversations for turn in own)
        has_thought = any(turn.fields.get("reasoning_content") and turn.trained for turn in turns)
        return found._replace(
            has_thought=has_thought, states=list(states.items()), shape=record.shape, unused=unused, label=label
        )

    def _measure(self, parsed: Parsed, may_estimate: bool, usual_system: str | None) -> Finding:
        if guess := self._estimates.guess(parsed) if may_estimate else None:
            (size, layouts), was_cut = guess, False
        else:
            item = self._reader.encode(parsed)
            size, layouts, was_cut = self._estimates.measured(parsed, item), item.layouts, item.was_cut
        for source in (media := sources(parsed.turns)):
            source.check()
        for layout in layouts if self._decodes else ():
            self._reader.pipeline.processor.decode(layout)
        first_pages = [source for source in media if not getattr(source, "page", 0)]
        contents = media_contents(first_pages)
        stamps = {content: _stamp(content) for content in set(contents)}
        keys = [*map(stamps.__getitem__, contents), *(each.digest() for each in media if not media_contents([each]))]
        return Finding(
            states=(),
            size=size,
            is_estimated=bool(guess),
            was_cut=was_cut,
            patches=patches_of(layouts),
            media_tokens=sum(layout.tokens for layout in layouts),
            has_video=any(source.kind == "video" for source in media),
            stamps=[(str(path), stamps[path]) for path in contents if isinstance(path, Path)],
            question=_question_key(parsed, stamps),
            keys=b"".join(key[:KEY_BYTES] for key in keys) or _text_key(parsed, usual_system),
        )


def _stamp(content: Path | bytes) -> bytes:
    try:
        return stamp(content)
    except OSError as error:
        raise UserError(f"{content!s} can't be read ({error.strerror}). Replace it.") from None


def _question_key(parsed: Parsed, stamps: dict[Path | bytes, bytes]) -> bytes:
    """The same for the same question about the same media, wherever they are kept and however it is answered."""
    turns = parsed.conversations[0]
    asked = turns[:-1] if turns[-1].role == "assistant" else turns
    key = hashlib.blake2b("\0".join([turn.text.strip() for turn in asked]).encode(), digest_size=8)
    key.update("".join(getattr(source, "selection", "") for source in sources(asked)).encode())
    for content in media_contents(sources(asked)):
        key.update(stamps[content])
    return key.digest()


def _text_key(parsed: Parsed, usual_system: str | None) -> bytes:
    """Of what a record without media asks. Runs store it, so it may not change, not even with `data.system`."""
    turns = [turn for turn in parsed.conversations[0] if turn.role in ("system", "user")]
    texts = (" ".join(turn.text.split()) for turn in turns if (turn.role, turn.text) != ("system", usual_system))
    return hashlib.blake2b("\0".join(texts).encode(errors="surrogatepass"), digest_size=KEY_BYTES).digest()
