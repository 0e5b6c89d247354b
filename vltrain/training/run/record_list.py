"""The records that a run began with, so that it keeps their order when an image is lost or replaced."""

import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vltrain.data.dataset import Dataset, Listed
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.training.distributed.world import World
from vltrain.training.preparation import RunInputs
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.folder import RECORD_LIST, RunFolder
from vltrain.training.run.identity import Sources, data_sources

_KEYS = ("data.train", "the media of")
_BEGAN = "the run began"  # in the faults that are made here


def list_lines(dataset: Dataset, sources: Sources) -> Iterator[str]:
    yield json.dumps({"digests": _digests(sources), "label_sum": dataset.facts.label_sum}) + "\n"
    yield from (json.dumps(record) + "\n" for record in dataset.listing())


def _digests(sources: Sources) -> list[list[str]]:
    return [list(sources.get(key, {}).values()) for key in _KEYS]


def is_list_of(path: Path, sources: Sources) -> bool:
    try:
        with path.open() as file:
            return bool(json.loads(file.readline())["digests"] == _digests(sources))
    except (OSError, ValueError, LookupError):
        return False


@dataclass
class Alignment:
    """How today's records stand to those that the run began with."""

    label_sum: list[float]
    order: list[int] = field(default_factory=list)  # today's index, for each place
    lost: dict[int, tuple[Listed, str]] = field(default_factory=dict)  # by place, with the fault
    left_out: list[str] = field(default_factory=list)  # the faults of records that have no place

    def apply(self, dataset: Dataset) -> None:
        dataset.facts.label_sum = self.label_sum  # balanced class weights stay as they were
        dataset.rearrange(self.order, self.lost)
        dataset.skipped.update(dict.fromkeys([*(fault for _, fault in self.lost.values()), *self.left_out]))


class _Advice:
    """What the user has been told to mend. Lines move when one is taken out, and records may share an image."""

    def __init__(self, reported: Collection[str]) -> None:
        faults = {fault for fault in reported if _BEGAN not in fault}
        self.places = set(map(_place, faults))
        self._by_word: dict[str, list[str]] = defaultdict(list)
        for fault in faults:
            for word in fault.split(" "):
                self._by_word[word].append(fault)

    def names_media_of(self, record: Listed) -> bool:
        return any(
            f" {path} " in fault for path, _ in record.media for fault in self._by_word.get(path.split(" ")[-1], ())
        )


def continued_sources(
    inputs: RunInputs, begun: Sources | None, recipe: Recipe, folder: RunFolder, world: World
) -> Sources:
    """The data's digests. Where it has changed only as a run's data may, they are those that the run `begun` with.

    The training records are then put in the order that they had.
    """
    sources = world.on_first(lambda: data_sources(inputs.train, inputs.validation))
    if not begun:
        return sources
    reported, skips = world.on_first(folder.noted_faults), recipe.data.on_error == "skip"
    if alignment := world.on_first(lambda: _align(folder.path / RECORD_LIST, begun, inputs.train, reported, skips)):
        alignment.apply(inputs.train)
        sources |= {key: begun[key] for key in _KEYS}
    for file in inputs.validation.files if inputs.validation else ():
        name, earlier = str(file.path), begun["data.validation"]
        is_mended = any(fault.startswith(f"{name}:") for fault in reported) or (skips and file.path.is_dir())
        if is_mended and name in earlier:
            sources["data.validation"][name] = earlier[name]
    return sources


def _align(path: Path, begun: Sources, dataset: Dataset, reported: Collection[str], skips: bool) -> Alignment | None:
    """None if the data is as it was, or differs in a way that its digests tell well enough.

    A record may change in any way once the run has `reported` it as bad, since that is the advice. With `skips`, one
    whose media are gone or changed is left out. Otherwise that is an error, which names the file.
    """
    digests, facts = _digests(begun)[0], dataset.facts
    is_same = _digests(begun) == [facts.digests, facts.media_fingerprints]
    if is_same or len(digests) != len(facts.digests) or not is_list_of(path, begun):
        return None
    with path.open() as file:
        alignment = Alignment(json.loads(file.readline())["label_sum"])
        earlier = [Listed(*json.loads(line)) for line in file]
    today, faults = list(dataset.listing()), {_place(fault): fault for fault in dataset.skipped}
    advice, edited = _Advice(reported), {n for n, each in enumerate(digests) if each != facts.digests[n]}

    def where(record: Listed) -> str:
        return Record(dataset.files[record.file].path, record.line, "", record.entry).where

    matches = _matches(earlier, today)
    new, following = set(range(len(today))) - set(matches), 0
    explained = set[int]()  # files whose edit is one that was advised
    for place, (record, index) in enumerate(zip(earlier, matches, strict=True)):
        changed = _changed_file(record, None if index is None else today[index])
        versions = [record] if index is None else [record, today[index]]
        if changed and any(where(each) in advice.places or advice.names_media_of(each) for each in versions):
            if index is None and following in new and today[following].file == record.file and record.file in edited:
                new.remove(index := following)  # its line was corrected
            changed = None
            explained.add(record.file)
        elif index is None and record.file in edited:
            if not dataset.files[record.file].path.is_dir():
                return None
            explained.add(record.file)
        if changed and not skips:
            raise UserError(
                f"{changed} since the run began. Put it back, or set data.on_error to skip to go on without its record "
                f"({where(record)}), or choose another output."
            )
        if index is None or changed:
            cause = f"{changed or 'it was taken out'} since {_BEGAN}."
            alignment.lost[place] = record, faults.get(where(record), f"{where(record)}: {cause}")
        alignment.order.append(index or 0)
        following = following if index is None else index + 1
    for record in (today[index] for index in sorted(new)):
        if record.file in edited and where(record) not in advice.places:
            return None
        explained.add(record.file)
        alignment.left_out.append(f"{where(record)}: it was bad when {_BEGAN}, so it has no place in the run's order.")
    if edited - explained:
        return None
    _refuse_wholesale_loss(alignment)
    return alignment


def _place(fault: str) -> str:
    return fault.partition(": ")[0]


def _matches(earlier: list[Listed], today: list[Listed]) -> list[int | None]:
    """For each earlier record, today's with the same text."""
    by_text: dict[tuple[int, str], deque[int]] = defaultdict(deque)
    for index, record in enumerate(today):
        by_text[record.file, record.digest].append(index)
    return [own.popleft() if (own := by_text[record.file, record.digest]) else None for record in earlier]


def _changed_file(earlier: Listed, today: Listed | None) -> str | None:
    if not today:
        return f"{' or '.join(path for path, _ in earlier.media) or 'a record'} has gone or become unreadable"
    pairs = zip(earlier.media, today.media, strict=False)
    return next((f"{path} has changed" for (_, before), (path, after) in pairs if before != after), None)


def _refuse_wholesale_loss(alignment: Alignment) -> None:
    """Such as of a drive that is not mounted: the run would go through its steps and learn nothing."""
    lost = list(alignment.lost.values())
    if len({tuple(map(tuple, record.media)) for record, _ in lost}) > 1 and 2 * len(lost) > len(alignment.order):
        raise UserError(
            f"{len(lost):,} of the run's {len(alignment.order):,} records have lost their media, which is too many to "
            f"skip. Put them back, or choose another output. The first: {lost[0][1]}"
        )
