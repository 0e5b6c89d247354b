"""A record's images and videos as typed parts, and the tags that stand for them."""

import re
from collections.abc import Mapping
from pathlib import Path
from string import digits
from typing import Any

from vltrain.data.records.fields import SETTING_NAMES, SPARE_NAMES, Fields, is_filled, snake_case, structured
from vltrain.data.records.settings import typed
from vltrain.errors import UserError
from vltrain.inputs.media.parts import PART_KEYS, PART_KINDS, content_of
from vltrain.inputs.media.selection import PAGE_KEYS, SPAN_KEYS

Message = dict[str, Any]
MediaPart = dict[str, Any]

MEDIA_FIELDS = {"image": "images", "video": "videos"}
# Unlike a video's fps or an image's width, these never merely describe a file.
SIZE_SETTINGS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height", "video_max_pixels"),
    *("nframes", "min_frames", "max_frames", "mm_processor_kwargs"),
)
_SETTINGS = {*SIZE_SETTINGS, *SETTING_NAMES["video_start"], *SETTING_NAMES["video_end"], *SPAN_KEYS, *PAGE_KEYS}
_SETTINGS |= {"duration", "fps"}
_SHEETS = {".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}  # whose empty cells are read as null
_TAG = re.compile(r"<(image|video)[_ ]?[0-9]*>|<(img)>[^<>]+</img>")
_NAMED_TAG, _NUMBERED_TAG = re.compile(r"<image_\d+>"), re.compile(r"<image \d+>")  # MiniCPM-V's, and MMMU's
_MARKUP = re.compile(
    r"""([`'"])<(image|video)>\1|<(image|video)> (element|tag)s?\b|</(image|video)>|\b(HTML5?|SVG|XML)\b.{0,80}\w <|"""
    r"\w <(image|video)>.{0,80}\b(HTML5?|SVG|XML)\b"
)


def media_value(value: Any) -> Any:
    """A path or a data URL, also from what `datasets` stores for an image, and from bare base64."""
    if isinstance(value, list):
        return list(map(media_value, value))
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and len(value) > 80 and value.startswith(("/9j/", "iVBORw0", "R0lGOD", "UklGR")):
        return f"data:;base64,{value}"
    return str(value) if type(value) is int else value  # an id


def media_part(kind: str, value: Any, fields: Fields, path: str) -> MediaPart:
    """An object may hold settings beside the file, as a part does."""
    if not isinstance(value, dict):
        return {"type": kind, kind: media_value(value)}
    given = {snake_case(key): each for key, each in value.items() if is_filled(each)}
    places = ("bytes", kind, f"{kind}_url", "url", "path", "value")
    fields.unused_inside.update(f"{path}.{key}" for key in value if snake_case(key) not in {*PART_KEYS, *places})
    content = next((given[key] for key in places if key in given), None)
    settings = {key: each for key, each in given.items() if key not in places}
    return {**settings, "type": kind, kind: media_value(content)}


def with_media(
    messages: list[Message], fields: Fields, side: str, settings: Mapping[str, Any]
) -> tuple[list[Message], dict[str, list[MediaPart]]]:
    """The messages, and the media that their tags stand for. `settings` are the record's for all of its media."""
    attached: dict[str, list[MediaPart]] = {}
    for kind, name in MEDIA_FIELDS.items():
        name = side + name if side and fields.get(side + name) else name
        if (value := fields.take(name)) is None:
            continue
        if kind == "image" and isinstance(value, dict) and all(tag.startswith("<image_") for tag in value):
            messages, value = _with_named_images(messages, value, _NAMED_TAG)
        elif kind == "image" and (numbered := _numbered_images(fields, name, messages)):
            messages, value = _with_named_images(messages, numbered, _NUMBERED_TAG)
        path = f"{fields.key_of[name]}{'[]' * isinstance(value, list)}"
        parts = [media_part(kind, each, fields, path) for each in (value if isinstance(value, list) else [value])]
        # Some records list once more what their parts name.
        if parts and [part[kind] for part in parts] != [each for _, each in _typed_media(messages, kind) if each]:
            attached[kind] = parts
    if fields.key_of.get("messages") == "conversations" and "images" not in fields.columns and "video" in attached:
        messages = _with_video_tag(messages, len(attached["video"]))
    for number, message in enumerate(messages, 1):
        if isinstance(text := message.get("content"), str) and "<" in text and message["role"] in ("user", "tool"):
            _refuse_lone_tags(text, number, attached)
    has_settings = settings or fields.named or not _SETTINGS.isdisjoint(fields.others)
    if has_settings and (attached or any(map(_has_parts, messages))):
        _add_settings(messages, attached, fields, settings)
    return messages, attached


def _with_video_tag(messages: list[Message], videos: int) -> list[Message]:
    """LLaVA-Video writes <image> for a record's one video."""
    asked = {
        index: each["content"]
        for index, each in enumerate(messages)
        if each["role"] == "user" and isinstance(each.get("content"), str)
    }
    text = "\n".join(asked.values())
    if videos != 1 or text.count("<image>") != 1 or "<video>" in text or _MARKUP.search(text):
        return messages
    return [
        {**each, "content": asked[index].replace("<image>", "<video>")} if index in asked else each
        for index, each in enumerate(messages)
    ]


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def _typed_media(messages: list[Message], kind: str) -> list[tuple[MediaPart, Any]]:
    """Each typed part of that kind, with what it names itself."""
    parts = (part for each in filter(_has_parts, messages) for part in each["content"])
    named = ((part, content_of(part)) for part in parts if PART_KINDS.get(str(part.get("type"))) == kind)
    return [(part, each.get("url") if isinstance(each, dict) else each) for part, each in named]


def _refuse_lone_tags(text: str, number: int, attached: Mapping[str, Any]) -> None:
    for tag in _TAG.finditer(text):
        if tag[2] and not attached:
            raise UserError(
                f"message {number} names an image as {tag[0]:.80}, which is not read. Write <image> there, and list "
                'the file under "images".'
            )
        if tag[1] and tag[1] not in attached:
            if _MARKUP.search(text):
                return
            raise UserError(
                f"message {number} has the tag {tag[0]}, but the record has no {tag[1]} for it. Give one under "
                f'"{tag[1]}s"; to keep the tag as text, put it in backticks or in a part of type text.'
            )


def refuse_empty_cell(fields: Fields, file: Path) -> None:
    """A row with a question of its own may be meant as text alone. It says so with `[]`, or with a true null."""
    if not fields.is_table or fields.get("images") or fields.get("videos") or isinstance(fields.get("chosen"), list):
        return
    keys = [*fields.empty_media, *(key for name, key in fields.others.items() if name in SPARE_NAMES["images"])]
    cells, is_asked = {key: structured(fields.given[key]) for key in keys}, "question" in fields.key_of
    if not cells or (is_asked and [] in cells.values()):
        return
    is_sheet = not _SHEETS.isdisjoint(suffix.lower() for suffix in file.suffixes)
    for key, value in cells.items():
        is_named = key in fields.empty_media
        if (is_named or not is_filled(value)) and (is_sheet or not is_asked or (is_named and value == "")):
            raise UserError(
                f'"{key}" is empty, so the record would be learned without its image or video. Give its path, or [] '
                "for a question that needs none."
            )


def _add_settings(
    messages: list[Message], attached: Mapping[str, list[MediaPart]], fields: Fields, settings: Mapping[str, Any]
) -> None:
    """Puts what the record says about its media on each part, which then uses or refuses it."""
    given = {name: fields.given[key] for name, key in fields.others.items() if is_filled(fields.given[key])}
    images, videos = (
        [*attached.get(kind, ()), *(part for part, content in _typed_media(messages, kind) if content)]
        for kind in MEDIA_FIELDS
    )
    if (images or videos) and (sizes := [*settings, *(name for name in SIZE_SETTINGS if name in given)]):
        raise UserError(
            f"the record sets {sizes[0]} for its own media, which is not supported. Remove it: the recipe's media "
            "settings apply to all."
        )
    for name in ("video_start", "video_end") if videos else ():
        times = fields.settings(name)
        if len({str(typed(time)) for time in times.values()}) > 1:
            raise UserError(f"the record has both {' and '.join(times)}. Name the {name} under data.columns.")
        for key, time in times.items():
            _spread(name, key, time, videos, fields)
    lasting = {"duration"} if any("video_start" in part and "video_end" not in part for part in videos) else set()
    for name in given.keys() & (SPAN_KEYS | lasting) if videos else ():
        # A `segment` or a `span` that is no pair of times is something else, such as its number.
        is_other = name in ("segment", "span") and not isinstance(structured(given[name]), list)
        if not is_other and not any(name in SETTING_NAMES[end] for end in ("video_start", "video_end")):
            _spread(name, fields.others[name], [structured(given[name])] * len(videos), videos, fields)
    if "fps" in given and (listed := [part for part in videos if isinstance(content_of(part), list)]):
        _spread("fps", fields.others["fps"], typed(given["fps"]), listed, fields)
    paged = [part for part in images if str(content_of(part))[-5:].lower().endswith((".pdf", ".tif", ".tiff"))]
    for name in given.keys() & PAGE_KEYS if paged else ():
        if name != "pages" or not str(given[name]).isdigit():  # that is their count
            pages = structured(given[name])
            _spread(name, fields.others[name], [pages] if len(paged) == 1 else pages, paged, fields)


def _spread(name: str, key: str, value: Any, parts: list[MediaPart], fields: Fields) -> None:
    """One value for all parts, or a list with one for each."""
    values = listed if isinstance(listed := structured(value), list) else [value] * len(parts)
    if len(values) != len(parts):
        raise UserError(f'"{key}" has {len(values)} values for {len(parts)} file(s). Give one, or one for each.')
    for part, each in zip(parts, values, strict=True):
        if part.setdefault(name, each) != each:
            raise UserError(f'"{key}" differs from the {name} that stands beside the file. Keep one.')
    fields.used.add(key)


def _numbered_images(fields: Fields, name: str, messages: list[Message]) -> dict[str, Any]:
    """By their tags, if the question has such tags as <image 1>. In other records than these, they stay text."""
    asked = "\n".join(str(each.get("content")) for each in messages if each["role"] == "user")
    if not (name in fields.joined or "choices" in fields) or "<image>" in asked or not _NUMBERED_TAG.search(asked):
        return {}
    if name not in fields.joined:
        listed = fields[name] if isinstance(fields[name], list) else [fields[name]]
        return {f"<image {number}>": each for number, each in enumerate(listed, 1) if is_filled(each)}
    keys = list(fields.joined[name].values())
    numbers = [key[len(key.rstrip(digits)) :] for key in keys]  # image_2 is the second, wherever it is listed
    pairs = zip(map(int, numbers), keys, strict=True) if len(set(numbers) - {""}) == len(keys) else enumerate(keys, 1)
    return {f"<image {number}>": fields.given[key] for number, key in pairs if is_filled(fields.given.get(key))}


def _with_named_images(
    messages: list[Message], images: Mapping[str, Any], tags: re.Pattern[str]
) -> tuple[list[Message], list[Any]]:
    """With plain tags in place of those that name an image, and the images in the order in which those occur."""
    shown: list[str] = []

    def plain_tag(tag: re.Match[str]) -> str:
        if tag[0] not in images:
            raise UserError(f"{tag[0]} names no image. The record has {', '.join(images)}.")
        shown.append(tag[0])
        return "<image>"

    def retagged(message: Message) -> Message:
        if message["role"] == "assistant" or not isinstance(message.get("content"), str):
            return message
        return {**message, "content": tags.sub(plain_tag, message["content"])}

    messages = list(map(retagged, messages))
    if shown and (unshown := images.keys() - shown):
        raise UserError(f"no question shows {min(unshown)}. Add that tag, or remove the image.")
    return messages, [images[name] for name in shown or sorted(images)]
