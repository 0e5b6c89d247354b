"""Draw shipping labels, and write them as a dataset.

`python -m demo.labels` writes scans and two sheets with which to follow docs/walkthrough.md.
"""

import csv
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

QUESTION = "Read this shipping label as JSON."
CITIES = (
    *("Lisbon", "Oslo", "Nairobi", "Toronto", "Madrid", "Sydney", "Dublin", "Vienna", "Tokyo", "Boston"),
    *("Lima", "Prague", "Cairo", "Denver", "Munich", "Seoul", "Geneva", "Austin", "Porto", "Leeds"),
)
SERVICES = ("Express", "Standard", "Economy", "Overnight")

Fields = dict[str, str | float]


def random_fields(chance: random.Random) -> Fields:
    return {
        "service": chance.choice(SERVICES),
        "city": chance.choice(CITIES),
        "zip": str(chance.randrange(10000, 100000)),
        "kg": chance.randrange(5, 300) / 10,
    }


def draw_label(fields: Fields, chance: random.Random) -> Image.Image:
    label = Image.new("RGB", (440, 440), "white")
    pen = ImageDraw.Draw(label)

    def write(y: int, text: str, size: int, colour: str = "black") -> None:
        pen.text((24, y), text, colour, ImageFont.load_default(size))

    pen.rectangle((0, 0, 440, 80), "black")
    write(14, str(fields["service"]), 46, "white")
    write(96, "SHIP TO", 20)
    write(122, str(fields["city"]), 52)
    write(188, f"ZIP {fields['zip']}", 46)
    pen.line((0, 254, 440, 254), "black", 3)
    write(268, f"Weight {fields['kg']} kg", 42)
    x = 24
    while x < 410:
        width = chance.randrange(2, 7)
        pen.rectangle((x, 340, x + width, 420), "black")
        x += width + chance.randrange(3, 8)

    parcel = Image.new("RGB", (512, 512), (chance.randrange(170, 205), chance.randrange(130, 160), 100))
    tilted = label.convert("RGBA").rotate(chance.uniform(-4, 4), Image.Resampling.BICUBIC, expand=True)
    parcel.paste(tilted, (chance.randrange(10, 40), chance.randrange(10, 40)), tilted)
    return parcel


def write_dataset(path: Path, count: int, seed: int) -> None:
    chance = random.Random(seed)
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            fields, image = random_fields(chance), f"images/{path.stem}-{number}.png"
            draw_label(fields, chance).save(path.parent / image)
            messages = [
                {"role": "user", "content": f"<image>{QUESTION}"},
                {"role": "assistant", "content": json.dumps(fields)},
            ]
            print(json.dumps({"messages": messages, "images": [image]}), file=file)


def write_sheet(path: Path, numbers: range) -> None:
    """Each scan's name and fields, as a spreadsheet would give them. Later rows come without the header."""
    chance = random.Random(numbers.start)
    with path.open("x", encoding="utf-8", newline="") as file:
        (path.parent / "scans").mkdir(exist_ok=True)
        sheet = csv.writer(file)
        for number in numbers:
            fields, name = random_fields(chance), f"label-{number}.png"
            draw_label(fields, chance).save(path.parent / "scans" / name)
            sheet.writerows([["filename", *fields]] * (number == 0) + [[name, *fields.values()]])


if __name__ == "__main__":
    try:
        write_sheet(Path("labels.csv"), range(80))
        write_sheet(Path("more.csv"), range(80, 160))
    except FileExistsError as error:
        raise SystemExit(f"{error.filename} already exists. Move it away first.") from None
