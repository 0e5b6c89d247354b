"""Seeded images, conversations and datasets."""

import json

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def turn(role, *parts):
    """Strings are text, dicts are typed parts, and anything else is an image."""

    def typed(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return part if isinstance(part, dict) else {"type": "image", "image": part}

    return {"role": role, "content": [typed(part) for part in parts]}


def chat(question, answer=None):
    return [turn("user", *question), *([turn("assistant", answer)] if answer is not None else [])]


def conversations(with_images):
    """Text, one image, and several images of different sizes over two turns. Answers differ much in length."""
    texts = [
        chat(["Say the word, café."], "x"),
        [turn("system", "Be brief."), *chat(["One?"], "a first answer"), *chat(["Two?"], "the other " * 9)],
    ]
    if not with_images:
        return [*texts, chat(["Count to three in words, then stop."], "one, two, three")]
    return [
        *texts,
        chat([noise(50, 37, 1), "What is it?"], "noise"),
        [*chat(["Compare", noise(30, 90, 2), "with", noise(64, 64, 3)], "alike"), *chat([noise(120, 20, 4)], "thin")],
    ]


def write_records(path, records):
    """Each record is a list of messages, a whole object, or a raw line. Images in memory are saved beside the file."""
    saved = []

    def save(image):
        saved.append(f"{path.stem}-{len(saved)}.png")
        image.save(path.parent / saved[-1])
        return saved[-1]

    def line(record):
        if isinstance(record, str):
            return record
        return json.dumps({"messages": record} if isinstance(record, list) else record, default=save)

    path.write_text("".join(line(record) + "\n" for record in records))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
