"""The files in a folder, and a folder of images as records."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path

from vltrain.data.formats.splits import Wanted, chosen_split, splits_of_images, word_of
from vltrain.data.formats.streams import IMAGE_START, is_litter, open_text, read_faults
from vltrain.data.records.fields import named_columns
from vltrain.data.records.reading import Reading, Row
from vltrain.errors import UserError
from vltrain.inputs.media.suffixes import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES, VIDEO_SUFFIXES

_MEDIA = IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNREAD_IMAGE_SUFFIXES
_SIDECARS = (".txt", ".caption", ".cls", ".json")
_UNREAD_DATA = frozenset(
    ".pkl .pickle .npy .npz .mat .h5 .hdf5 .sqlite .sqlite3 .db .duckdb .mdb .accdb .dbf .xml .numbers .orc .avro "
    ".tfrecord .tfrecords .sav .dta .sas7bdat .rds .rdata .lance .7z .rar .lz4 .gz .bz2 .xz .zst".split()
)
_NOT_DATA = (".md", ".py", ".ipynb", ".sh", ".bat", ".ini", ".url", ".lnk", ".log", ".xmp", ".aae", ".cff")
_NOT_DATA_NAMES = ("readme", "license", "licence", "copying", "citation", "thumbs", "recipe", "dataset_info")
_NO_CLASSES = ("images", "image", "imgs", "img", "photos", "pictures", "jpegimages", "scans", "videos", "data")
_OF_A_RUN = {"run.json", "recipe.yaml"}  # a run's folder is often kept among its data
_BY_FOLDERS = "To go by the folders' names all the same, set data.columns to {label: label}."


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 (quicker, for a million of them)


def _stem(name: str) -> str:
    return name[: len(name) - len(suffix_of(name))]


def is_media(name: str) -> bool:
    return suffix_of(name) in _MEDIA


def visible_files(folder: Path, barred: list[OSError] | None = None) -> list[str]:
    """Their paths from there, at any depth. A subfolder that can't be read is an error, or is added to `barred`."""

    def walk(prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(folder / prefix).rstrip("/") + "/"
        if any(each.startswith(real) for each in above):  # a link to a folder that holds it
            return
        try:
            with os.scandir(folder / prefix) as entries:
                found = sorted((each.name, each.is_symlink(), each) for each in entries if not is_litter(each.name))
            if prefix and _OF_A_RUN.issubset(name for name, _, _ in found):
                return
            for name, is_link, entry in found:
                if (folder / prefix / name).is_dir() if is_link else entry.is_dir():
                    yield from walk(f"{prefix}{name}/", (*above, real))
                else:
                    yield prefix + name
        except OSError as error:
            if barred is None or not prefix:
                raise
            barred.append(error)

    with read_faults(folder):
        return list(walk("", ()))


def repeats(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """The names that are only links to another of them, each with that other."""
    real_folder = cache(lambda parent: os.path.realpath(folder / parent))
    start, first, found = real_folder(""), dict[str, str](), {}
    places = {name: f"{real_folder(name.rpartition('/')[0])}/{name.rpartition('/')[2]}" for name in names}
    for name in sorted(names, key=lambda each: places[each] != f"{start}/{each}"):
        if first.setdefault(places[name], name) != name:
            found[name] = first[places[name]]
    for place, name in first.items():
        if os.path.islink(place) and (other := first.get(os.path.realpath(place), name)) != name:  # noqa: PTH114
            found[name] = other
    return found


def under(prefix: str, names: Iterable[str]) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def class_of(name: str) -> str | None:
    return name.partition("/")[0] if "/" in name else None


def _starts_as_image(path: Path) -> bool:
    """Of a file whose name doesn't say. It may also be a link to a folder that is gone."""
    with read_faults(path), path.open("rb") as file:
        return bool(IMAGE_START.match(file.read(16)))


def is_inert(name: str) -> bool:
    own = name.rpartition("/")[2].lower()
    return own.endswith(_NOT_DATA) or own.startswith(_NOT_DATA_NAMES) or is_media(_stem(own))  # such as a.jpg.bak


def media_among(folder: Path, names: Iterable[str]) -> list[str]:
    """Those that are examples. One that nothing reads is among them, so that it is reported."""
    found = [name for name in names if is_media(name) or (not is_inert(name) and _starts_as_image(folder / name))]
    readable = {_stem(name) for name in found if suffix_of(name) not in UNREAD_IMAGE_SUFFIXES}
    has_classes = any("/" in name for name in found)
    return [
        name
        for name in found
        if not (suffix_of(name) in UNREAD_IMAGE_SUFFIXES and _stem(name) in readable)  # a camera's raw copy
        and not (has_classes and "/" not in name and suffix_of(name) in (".pdf", ".ico", ".svg"))
    ]


def sidecars(names: Iterable[str]) -> list[str]:
    """The files that are named like an image beside them."""
    listed = list(names)
    others = [name for name in listed if suffix_of(name) in _SIDECARS]
    stems = set(map(_stem, filter(is_media, listed))) if others else ()
    return [name for name in others if _stem(name) in stems]


def refuse_unread_labels(folder: Path, names: Sequence[str], media: Sequence[str], columns: Collection[str]) -> None:
    """Before the folders' names are taken for the labels. `columns` are those that the user has named."""
    if not {"label", *(suffix[1:] for suffix in _SIDECARS)}.isdisjoint(columns):
        return
    for name in sidecars(names)[:1]:
        raise UserError(
            f"{folder / name} is named like an image beside it. If such files hold the answers, set data.columns to "
            f"{{answer: {suffix_of(name)[1:]}}}. {_BY_FOLDERS}"
        )
    classes = {name.split("/")[-2] for name in media if "/" in name}
    own = [name.rpartition("/")[2].encode(errors="surrogateescape") for name in media[:: len(media) // 100 + 1]]
    for name in sorted(name for name in set(names).difference(media) if not is_inert(name) and not is_media(name)):
        with read_faults(folder / name), (folder / name).open("rb") as file:
            start = file.read(1 << 20)
        if len(classes) == 1 or suffix_of(name) in _UNREAD_DATA or any(each in start for each in own):
            raise UserError(
                f"{folder / name} may hold the images' labels, but such a file is not read from a folder. Save it as "
                f".csv or .jsonl, or move it away. {_BY_FOLDERS}"
            )
    if "images" in (tops := set(map(class_of, media))) and len(tops) > 1:
        raise UserError(f"{folder} has no data file, and 'images' would be a class. Name the subfolder. {_BY_FOLDERS}")


def classes_at(media: Sequence[str], prefix: str, where: str, wanted: Wanted | None) -> tuple[str, bool]:
    """The folder of the classes, below any that only wrap them, and whether the `wanted` split was on the way."""
    own = under(prefix, media)
    if wanted and (tops := splits_of_images(own, wanted.split)):
        return classes_at(media, f"{prefix}{chosen_split(tops, where, wanted)}/", where, None)[0], True
    top = classes.pop() if len(classes := set(map(class_of, own))) == 1 else None
    if top and (
        top.lower() in _NO_CLASSES or word_of(top) == top or len(set(map(class_of, under(f"{top}/", own)))) > 1
    ):
        return classes_at(media, f"{prefix}{top}/", where, wanted)
    return prefix, False


def class_rows(folder: Path, reading: Reading) -> Iterator[Row]:
    """The classes take turns, so that the first so many records have some of each."""
    media = media_among(folder, visible_files(folder))
    by_class: dict[str | None, list[str]] = {}
    for name, other in (repeated := repeats(folder, media)).items():
        if class_of(name) != class_of(other):
            raise UserError(f"{folder / name} is {folder / other} by a link, and so has two labels. Remove the link.")
    for name in media:
        if name not in repeated:
            by_class.setdefault(class_of(name), []).append(name)
    columns = [theirs for _, theirs in named_columns(reading) if f".{theirs}" in _SIDECARS]
    for number, name in enumerate((name for turn in zip_longest(*by_class.values()) for name in turn if name), 1):
        record = {"videos" if suffix_of(name) in VIDEO_SUFFIXES else "images": name, "label": class_of(name)}
        for column in columns:
            record[column] = None
            if (path := folder / f"{_stem(name)}.{column}").exists():
                with open_text(path, reading.encoding) as file:
                    record[column] = file.read().strip()
        # Escapes would hide a text's undecoded bytes, while released runs hold a digest of the escaped names.
        yield Row(number, json.dumps(record, ensure_ascii=not columns))
