"""What a family's processor provides. The base class is that of a model without media."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vltrain.checkpoint.export import Files
from vltrain.checkpoint.folder import ModelFolder
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation, Part, Source, sources
from vltrain.inputs.images import ImageSource
from vltrain.inputs.tokenizer import Vocabulary
from vltrain.models.batch import Grid, Media


@dataclass(frozen=True)
class MediaSettings:
    """Each is the model's own setting when left out."""

    max_image_tokens: int | None = None


@dataclass(frozen=True)
class Run:
    """Feature tokens with no text between them."""

    length: int
    positions: np.ndarray | None = None  # [3, length], from the run's start; by default they count on like text


@dataclass(frozen=True)
class MediaLayout:
    """How one image or video enters a prompt, worked out from its header."""

    source: Source
    text: str  # has one feature token for each run
    runs: Sequence[Run]
    grids: tuple[Grid, ...]
    decode: Callable[[], np.ndarray]


class Processor:
    placeholders: tuple[str, ...] = ()  # what the template writes for an image or video
    feature_tokens: tuple[str, ...] = ()  # the tokens that features replace
    markers: tuple[str, ...] = ()  # all tokens that `MediaLayout.text` may hold
    stop_tokens: tuple[str, ...] = ()  # beside those of the generation config

    def __init__(self, folder: ModelFolder, vocabulary: Vocabulary, settings: MediaSettings) -> None:
        self.folder, self.vocabulary, self.settings = folder, vocabulary, settings

    def content(self, parts: Sequence[Part]) -> Any:
        """A message's content, in the form that this family's templates take."""
        return "".join(part for part in parts if isinstance(part, str))

    def layouts(self, media: Sequence[Source]) -> list[MediaLayout]:
        """For all media of a conversation, in order."""
        return [self.image_layout(source) for source in media]

    def image_layout(self, image: ImageSource) -> MediaLayout:
        raise UserError(f"{self.folder.name} takes no images. Remove them, or use a vision-language model.")

    def export_files(self) -> Files:
        """The processor's files, holding the settings in use."""
        return {}

    def expand(self, text: str, conversation: Conversation, media_texts: Sequence[str]) -> str:
        """Swap the placeholders in a rendered conversation, which may be the start of a longer one."""
        if not self.placeholders:
            return text
        pieces = re.split("|".join(map(re.escape, self.placeholders)), text)
        if len(pieces) - 1 != len(sources(conversation)):
            raise UserError("the chat template drops some of the media. Put them in a user's turn.")
        return pieces[0] + "".join(media + piece for media, piece in zip(media_texts, pieces[1:], strict=False))

    def media(self, layout: MediaLayout) -> Media:
        """Reads the content for its key, and leaves the decoding for whoever needs the pixels."""
        key = hashlib.sha256(layout.source.digest() + f"{layout.grids}{self._fingerprint}".encode()).hexdigest()
        return Media(key, layout.grids, sum(run.length for run in layout.runs), layout.decode)

    @cached_property
    def _fingerprint(self) -> str:
        return json.dumps(self.export_files(), sort_keys=True)


class ProcessorFiles:
    """A folder's image or video settings, in a file of their own or in a section of processor_config.json."""

    def __init__(self, folder: ModelFolder) -> None:
        names = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
        self.contents = {name: content for name in names if (content := folder.read_json(name))}
        self.general = self.contents.get(names[0], {})
        self._images = [self.general.get("image_processor"), self.contents.get(names[1])]
        self._videos = [self.general.get("video_processor"), self.contents.get(names[2])]
        if not any(self._images):
            raise UserError(f"{folder.name} has no preprocessor_config.json. Copy the model's processor files into it.")

    @property
    def image(self) -> dict[str, Any]:
        return next(section for section in self._images if section)

    def update_image(self, **settings: Any) -> None:
        for section in filter(None, self._images):
            section.update(settings)
