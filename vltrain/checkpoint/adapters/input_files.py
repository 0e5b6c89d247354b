"""The tokenizer, chat template, processor and generation config that another tool saved with its adapter."""

import re
import zlib
from base64 import b64decode, b64encode
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vltrain.checkpoint.folder import (
    ABSENT,
    EXPORT_FORMAT,
    INPUT_FILES,
    PROCESSOR_FILES,
    SETTINGS_FILE,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    Files,
    ModelFolder,
    as_bytes,
    read_bytes,
    read_json,
    require_model_files,
)
from vltrain.errors import UserError

SWIFT_FILE = "args.json"  # ms-swift saves its arguments with an adapter, and no tokenizer


def listed_files(adapter: Path, settings: dict[str, Any]) -> Files:
    """For an adapter of ours. Those that it took over from an earlier adapter are only named, and lie beside it."""
    named = [name for name in INPUT_FILES if name in settings.get("own_files", ())]
    return {name: read_bytes(adapter / name) for name in named} | settings.get("files", {})


def packed(files: Files) -> dict[str, str]:
    """As a checkpoint's manifest holds them. A tokenizer has some MB."""
    return {name: b64encode(zlib.compress(as_bytes(content))).decode() for name, content in files.items()}


def unpacked(files: dict[str, str]) -> Files:
    return {name: zlib.decompress(b64decode(content)) for name, content in files.items()}


def own_files(adapter: Path, base: ModelFolder) -> Files:
    """To be laid over the base. It leaves out what is the same there, so that such an adapter shares its tokenizer."""
    require_model_files(adapter, INPUT_FILES)
    files = {name: content for name in INPUT_FILES if (content := read_bytes(adapter / name))}
    swift = arguments if "template" in (arguments := read_json(adapter / SWIFT_FILE)) else {}
    if swift.get("new_special_tokens") and "tokenizer.json" not in files:
        files |= _tokenizer_with(base, swift["new_special_tokens"])
    own = base.overlaid(dict.fromkeys(INPUT_FILES, ABSENT) | files)
    changes = {**_in_place_of_tokenizer(own, base), **_in_place_of_processor(own, base), **files}
    changes |= _template(own, base, base.overlaid(changes))
    if swift and not any(map(own.has, TEMPLATE_FILES)):
        _refuse_other_template(swift)
    if (pixels := _max_pixels(swift)) and base.config.tower:
        changes |= _processor_limited_to(pixels, base.overlaid(changes))
    if swift.get("system"):
        run = {**base.settings.get("run", {}), "system": swift["system"]}
        changes[SETTINGS_FILE] = {**base.settings, "format": EXPORT_FORMAT, "run": run}
    return {name: content for name, content in changes.items() if as_bytes(content) != base.read_bytes(name)}


def _in_place_of_tokenizer(own: ModelFolder, base: ModelFolder) -> dict[str, Any]:
    """A vocabulary of its own hides the base's files, which transformers would mix with it."""
    if not any(map(own.has, ("tokenizer.json", "vocab.json", "tokenizer.model"))):
        return {}
    files: dict[str, Any] = dict.fromkeys(TOKENIZER_FILES, ABSENT)
    if not own.has("tokenizer_config.json"):  # the base's still says which token has which role
        files["tokenizer_config.json"] = _without(base.read_json("tokenizer_config.json"), "added_tokens_decoder")
        files["special_tokens_map.json"] = base.read_bytes("special_tokens_map.json")
    return files


def _in_place_of_processor(own: ModelFolder, base: ModelFolder) -> dict[str, Any]:
    """Image and video settings may be files or sections, and none of the base's may come before the adapter's."""
    general, images, _ = PROCESSOR_FILES
    if not (own.has(images) or "image_processor" in own.read_json(general)):
        return {}
    files: dict[str, Any] = dict.fromkeys(PROCESSOR_FILES, ABSENT)
    return files | {general: _without(base.read_json(general), "image_processor", "video_processor") or ABSENT}


def _template(own: ModelFolder, base: ModelFolder, combined: ModelFolder) -> dict[str, Any]:
    """A tokenizer that was saved without its processor has a copy of the base's template for text alone."""
    published = base.chat_templates()
    chosen = [template for template in own.chat_templates()[:1] if template not in published] or published[:1]
    if chosen == published[:1] == combined.chat_templates()[:1]:
        return {}
    return dict(zip(TEMPLATE_FILES, (chosen[0], ABSENT), strict=True))


def _refuse_other_template(swift: dict[str, Any]) -> None:
    """ms-swift's templates are code. It notes the model's own, and `default` is that of no model."""
    usual = re.findall(r"\btemplate='([^']+)'", str(swift.get("model_meta")))
    if (name := swift["template"]) and (name not in usual if usual else name == "default"):
        raise UserError(
            f"it was trained with ms-swift's template '{name}', which is not the model's own. Put that template in its "
            f"folder, as {TEMPLATE_FILES[0]}."
        )


def _max_pixels(swift: dict[str, Any]) -> int | None:
    """ms-swift shrinks an image to the first, and then hands the second to Qwen's processor."""
    passed = {key.lower(): value for key, value in (swift.get("model_kwargs") or {}).items()}
    limits = [int(each) for each in (swift.get("max_pixels"), passed.get("max_pixels")) if each]
    return min((each for each in limits if each > 0), default=None)


def _processor_limited_to(pixels: int, folder: ModelFolder) -> dict[str, Any]:
    """For images only, so video that shared their settings gets a file of its own."""
    general, images, videos = PROCESSOR_FILES
    files = {name: content for name in PROCESSOR_FILES if (content := folder.read_json(name))}
    sections = list(filter(None, [files.get(general, {}).get("image_processor"), files.get(images)]))
    if not folder.raw_config["model_type"].startswith("qwen"):
        raise UserError(
            f"it was trained with max_pixels {pixels}, and this model's processor has no such limit. Remove that from "
            f"its {SWIFT_FILE}, and shrink the images yourself."
        )
    if videos not in files and "video_processor" not in files.get(general, {}):
        files[videos] = dict(sections[0])
    for section in sections:
        size = section.get("size") or {}
        least = section.get("min_pixels") or size.get("shortest_edge") or 56 * 56  # transformers' default
        most = min(pixels, section.get("max_pixels") or size.get("longest_edge") or pixels)
        section.update(min_pixels=least, max_pixels=most, size={"shortest_edge": least, "longest_edge": most})
    return files


def _tokenizer_with(base: ModelFolder, tokens: list[str]) -> dict[str, bytes]:
    from transformers import AutoTokenizer

    with base.tokenizer_folder() as folder, TemporaryDirectory(prefix="vltrain-") as saved:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.add_special_tokens({"extra_special_tokens": tokens})
        tokenizer.save_pretrained(saved)
        return {name: content for name in TOKENIZER_FILES if (content := read_bytes(Path(saved, name)))}


def _without(content: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key not in keys}
