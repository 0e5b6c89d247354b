"""The program in a model card, which asks the model as its run did."""

import json
import re
from typing import Any

from vltrain.checkpoint.folder import ModelFolder
from vltrain.inputs.run_settings import RunSettings

PATH_LINE = 'path = "{}"  # this folder, or its name on the hub'
_MEDIA = {"image": "image.jpg", "video": "video.mp4"}
_TEMPLATE = 'processor.apply_chat_template(messages, {}tokenize=True, return_dict=True, return_tensors="pt")'


def pipeline_tag(model: ModelFolder) -> str:
    """The hub's name for what it does."""
    if head := model.config.decoder.score:
        return "image-classification" if model.config.tower and head.drops_answer else "text-classification"
    return "image-text-to-text" if model.config.tower else "text-generation"


def example(
    model: ModelFolder, run: RunSettings, has_turns: bool, is_adapter: bool = False, base: str | None = None
) -> str:
    """In transformers if that has a class for the model, and otherwise in vltrain.

    For an adapter, `model` is its base, and `base` that one's name on the hub.
    """
    kind = model.raw_config["model_type"]
    has_class = kind != "minicpmv"
    if model.config.decoder.score:
        has_class = kind.startswith(("llama", "qwen")) and not model.config.tower and not is_adapter
    places, source = [PATH_LINE.format(".")], "base" if is_adapter else "path"
    if is_adapter:
        places.append(f"base = {_literal(base)}" if base else 'base = "BASE"  # the model that it was trained from')
        if has_class and model.hub_revision and model.hub_revision[0] == base:
            source = f"base, revision={_literal(model.hub_revision[1])}"
    messages = ["messages = [", *(f"    {_literal(each)}," for each in _messages(model, run)), "]"]
    if has_class:
        imports, opening, asking = _in_transformers(model, source, has_turns, max(2 * run.longest_answer, 128))
    else:
        imports, opening, asking = ["from vltrain import Engine"], [], _in_vltrain(model, is_adapter)
    paragraphs = (imports, places + opening, messages if has_turns or not has_class else [], asking)
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def _in_transformers(
    model: ModelFolder, source: str, has_turns: bool, limit: int
) -> tuple[list[str], list[str], list[str]]:
    decoder, sees, is_adapter = model.config.decoder, bool(model.config.tower), source != "path"
    kind = "SequenceClassification" if decoder.score else "ImageTextToText" if sees else "CausalLM"
    names = [f"AutoModelFor{kind}", "AutoProcessor" if sees else "AutoTokenizer", *["GenerationConfig"] * is_adapter]
    imports = [*["from peft import PeftModel"] * is_adapter, f"from transformers import {', '.join(names)}"]
    opening = [
        f"processor = {names[1]}.from_pretrained(path)",
        f'model = {names[0]}.from_pretrained({source}, device_map="auto")',
    ]
    if is_adapter:
        if decoder.vocabulary > model.stored_rows:
            opening.append(f"model.resize_token_embeddings({decoder.vocabulary}, mean_resizing=False)")
        opening += [
            "model.generation_config = GenerationConfig.from_pretrained(path)",
            "model = PeftModel.from_pretrained(model, path)",
        ]
    if decoder.score:
        scores = "print(model(**inputs.to(model.device)).logits[0].tolist())"
        return imports, opening, [f"inputs = {_TEMPLATE.format('')}", scores]
    inputs = _TEMPLATE.format("add_generation_prompt=True, ")
    asking = [
        f"inputs = {inputs}" if has_turns else 'inputs = processor(text="Once upon a time", return_tensors="pt")',
        f"output = model.generate(**inputs.to(model.device), max_new_tokens={limit}, do_sample=False)",
        'print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return imports, opening, asking


def _in_vltrain(model: ModelFolder, is_adapter: bool) -> list[str]:
    engine, named = ('base, lora_modules={"tuned": path}', ', model="tuned"') if is_adapter else ("path", "")
    call = f"score([messages]{named})" if model.config.decoder.score else f"chat([messages]{named}, temperature=0)"
    return [f"with Engine({engine}) as engine:", f"    print(engine.{call}[0])"]


def _messages(model: ModelFolder, run: RunSettings) -> list[dict[str, Any]]:
    head, question = model.config.decoder.score, run.question
    turns = {
        "system": run.system,
        "user": "Your question" if question is None else question,
        "assistant": "An answer to score" if head and not head.drops_answer else None,
    }
    messages: list[dict[str, Any]] = []
    for role, text in turns.items():
        if text or role == "user":
            messages.append({"role": role, "content": _parts(role, text or "") if model.config.tower else text})
    return messages


def _parts(role: str, text: str) -> list[dict[str, str]]:
    """As in a record, the question's tags stand for the media, and an image without a tag comes first."""
    pieces = re.split("<(image|video)>", text) if role == "user" else [text]
    if role == "user" and len(pieces) == 1:
        pieces = ["", "image", text]
    return [
        {"type": piece, piece: _MEDIA[piece]} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]


def _literal(value: Any) -> str:
    """JSON of strings, lists and objects is Python too, on one line."""
    return json.dumps(value, ensure_ascii=False)
