"""What a run reads, and how."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from vltrain.data.records.reading import known_encoding
from vltrain.training.recipe.values import (
    NUMBER,
    Amount,
    Columns,
    Name,
    Place,
    PositiveAmount,
    PositiveCount,
    Section,
)

_Encoding = Annotated[Name, AfterValidator(known_encoding)]


class Source(Section):
    path: Place
    """A file, folder, glob or hub dataset."""
    weight: PositiveAmount | None = None
    """This source's share of each epoch in a [data mixture](files.md#mixtures), relative to the other weights."""
    split: Name | None = None
    """The [split](files.md#splits-and-configs) of a folder or a hub dataset, or the sheet of a workbook. The default is
    the one named like `train` or `validation`."""
    config: Name | None = None
    """The configuration (subset) of a folder or a hub dataset."""
    revision: Name | None = None
    """The branch, tag or commit of a [hub dataset](files.md#hub-datasets). The default is its main branch."""
    media_root: Place | None = None
    """Replaces `data.media_root` for this source."""
    columns: Columns | None = None
    """Replaces `data.columns` for this source."""
    question: Name | None = None
    """Replaces `data.question` for this source."""
    encoding: _Encoding | None = None
    """Replaces `data.encoding` for this source."""


def _form(value: Any) -> str:
    return "list" if isinstance(value, list | tuple) else "keys" if isinstance(value, dict | Source) else "path"


_Path = Annotated[Place, Tag("path")]
_Keys = Annotated[Source, Tag("keys")]
_Entries = Annotated[list[Annotated[_Path | _Keys, Discriminator(_form)]], Field(min_length=1), Tag("list")]
Sources = Annotated[_Path | _Keys | _Entries, Discriminator(_form)]


class Data(Section):
    train: Sources
    """The [training data](data.md): a file, folder, glob or hub dataset. It may also be a mapping with the keys below,
    or a list of sources."""
    validation: Sources | None = None
    """The validation data, written like `data.train` but without weights."""
    validation_split: Annotated[int | float, NUMBER, Field(gt=0)] | None = None
    """Holds training records out for [validation](data.md#holding-records-out): a share such as 0.1, or a count.
    Records that share an image or a video stay on one side."""
    max_records: PositiveCount | None = None
    """If there are more training records than this, a fixed random sample of this size is trained on."""
    transform: Name | None = None
    """A function that [changes each training record](data.md#augmentation), as `file.py:function`."""
    media_root: Place | None = None
    """The folder that the records' relative media paths start from. The default is the folder of their file."""
    columns: Columns = {}
    """Maps vltrain's field names to [your columns](records.md#tables), as in `{question: ask, answer: reply, image:
    scan}`. `{answer: [company, total]}` makes one JSON answer of several columns, and `{unused: [a, b]}` names columns
    to [pass over](records.md#unused-fields)."""
    question: Name | None = None
    """The question for each record of a table or image folder that has none."""
    system: Name | None = None
    """The system prompt for each record that has none."""
    encoding: _Encoding | None = None
    """The [encoding](files.md#encodings) of those text files that are not Unicode, such as `cp1252`."""
    boxes: Literal["pixels", "fractions", "thousandths", "as_written"] | None = None
    """The unit of the [boxes](boxes.md#boxes-in-the-text) in a record's text, from which they are converted to the
    model's coordinates. With `as_written` they are left alone. By default a record whose boxes could be in several
    units is refused."""
    max_length: PositiveCount = 2048
    """The maximum sequence length of a record, including its image and video tokens."""
    too_long: Literal["error", "truncate"] = "error"
    """With `error`, a longer record is a bad record. `truncate` cuts text from its end, but never cuts media or the
    whole answer."""
    on_error: Literal["stop", "skip"] = "stop"
    """With `stop`, a bad record ends the run. `skip` leaves it out and lists it in `skipped.txt`."""

    @property
    def validates(self) -> bool:
        return bool(self.validation or self.validation_split)

    def sources(self, key: str) -> list[Source]:
        given: Any = getattr(self, key) or []
        listed = given if _form(given) == "list" else [given]
        return [Source(path=each) if isinstance(each, str) else each for each in listed]


class Video(Section):
    fps: PositiveAmount = 2.0
    """The number of frames sampled from each second of video."""
    max_frames: PositiveCount = 32
    """The maximum number of frames sampled from one video."""


class Media(Section):
    max_image_tokens: PositiveCount | None = None
    """Limits the [image resolution](media.md#images), as a number of tokens for each image, video frame or pair of
    frames. The default is the model's own limit."""
    bit_depth: Annotated[int, Field(ge=8, le=32)] | None = None
    """How many bits are in use in images of [more than eight](media.md#more-than-eight-bits), such as 12 or 16. By
    default each image is scaled by its own values. The export remembers it."""
    video: Video = Video()
    feature_cache_mb: Amount = 1024
    """The host memory that each rank uses to cache the output of a frozen vision tower. 0 turns the cache off."""
