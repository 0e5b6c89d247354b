"""The records that a run began with, so that it keeps their order when an image is lost or replaced."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from vltrain.data.dataset import Dataset, Listed, text_digest
from vltrain.data.index import BadRecord, Place
from vltrain.data.records.record import Record
from vltrain.errors import UserError, located
from vltrain.training.distributed.world import World
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.earlier import BEGAN, NO_PLACE, Alignment, EarlierRun, place_of
from vltrain.training.run.folder import RECORD_LIST, RunFolder
from vltrain.training.run.identity import Sources, data_sources
from vltrain.training.run.rereading import Rereading
from vltrain.training.run.split_history import update_split
from vltrain.training.starting.preparation import RunInputs

_KEYS = ("data.train", "the media of")


def list_lines(dataset: Dataset, sources: Sources) -> Iterator[str]:
    header: dict[str, Any] = {"digests": _digests(sources), "label_sum": dataset.facts.label_sum}
    if dataset.is_rearranged:  # this version reads its files otherwise than the one that began the run
        header["excused"] = sorted(set(map(_cause, dataset.excused)))
    if dataset.scope.sample:
        header["total"] = dataset.total
    if dataset.split:
        header |= {"trained": dataset.split.trained, "held_out": dataset.split.held_out}
    yield json.dumps(header) + "\n"
    yield from (json.dumps(record) + "\n" for record in dataset.whole.listing())


def _digests(sources: Sources) -> list[list[str]]:
    return [list(sources.get(key, {}).values()) for key in _KEYS]


def is_list_of(path: Path, sources: Sources) -> bool:
    return bool(_header(path, sources))


def _header(path: Path, sources: Sources) -> dict[str, Any]:
    """Empty unless the list is of these sources."""
    with suppress(OSError, ValueError, LookupError), path.open() as file:
        if (header := json.loads(file.readline()))["digests"] == _digests(sources):
            return dict(header)
    return {}


class _Advice:
    """What the user has been told to mend. Lines move when one is taken out, and records may share an image."""

    def __init__(self, reported: Collection[str]) -> None:
        faults = {fault for fault in reported if BEGAN not in fault}
        self.places = set(map(place_of, faults))
        self._by_word: dict[str, list[str]] = defaultdict(list)
        for fault in faults:
            for word in fault.split(" "):
                self._by_word[word].append(fault)

    def names_media_of(self, record: Listed) -> bool:
        return any(
            f" {path} " in fault for path, _ in record.media for fault in self._by_word.get(path.split(" ")[-1], ())
        )


def continued_sources(
    inputs: RunInputs, earlier: EarlierRun | None, recipe: Recipe, folder: RunFolder, world: World
) -> Sources:
    """The data's digests. Where it has changed only as a run's data may, they are those of the `earlier` run.

    The training records are then put in the order that they had. A bad record that the run can't excuse is an error.
    """

    if not earlier:
        return world.on_first(lambda: _sources(inputs))
    begun, path, skips = earlier.sources, folder.path / RECORD_LIST, recipe.data.on_error == "skip"
    train = Rereading(earlier, recipe, "train", inputs.train)
    if inputs.train.scope.sample and (places := world.on_first(lambda: _sampled(path, begun, train, folder))):
        world.together(lambda: inputs.train.reopen(set(places)))
    sources = world.on_first(lambda: _sources(inputs))

    def excuse(dataset: Dataset, faults: Collection[str]) -> Collection[str]:
        try:
            dataset.excuse(faults)
        except BadRecord as error:
            folder.note_faults([error.fault])
            raise
        return faults

    def realign() -> tuple[Alignment | None, Collection[str]]:
        if not (header := _header(path, begun)):
            return train.alignment(), excuse(inputs.train, train.excused_faults())
        causes = set(header.get("excused", ()))
        excused = excuse(inputs.train, [fault for fault in inputs.train.facts.faults if _cause(fault) in causes])
        with located(recipe.where("output")):
            return _align(path, header, train, folder.noted_faults(), skips), excused

    alignment, excused = world.on_first(realign)
    inputs.train.excuse(excused)
    if alignment:
        world.together(lambda: alignment.apply(inputs.train, inputs.validation))
        update_split(inputs.export_files, inputs.train)
        sources |= {key: begun[key] for key in _KEYS}
    if not (data := inputs.validation):
        return sources
    validation = Rereading(earlier, recipe, "validation", data)
    excused, is_same = world.on_first(lambda: (excuse(data, validation.excused_faults()), validation.has_same_files))
    data.excuse(excused)
    if is_same or inputs.train.split:  # whose files have been compared as those of training
        sources["data.validation"] = dict(begun["data.validation"])
        return sources
    reported = world.on_first(folder.noted_faults)
    for file in data.files:
        name, before = str(file.path), begun["data.validation"]
        is_mended = any(fault.startswith(f"{name}:") for fault in reported) or (skips and file.path.is_dir())
        if is_mended and name in before:
            sources["data.validation"][name] = before[name]
    return sources


def _sources(inputs: RunInputs) -> Sources:
    sources = data_sources(inputs.train, inputs.validation)
    if transform := inputs.train.transform:
        sources["data.transform"] = {transform.name.rpartition(":")[0]: transform.digest}
    return sources


def _listed(path: Path) -> list[Listed]:
    with path.open() as file:
        return [Listed(*json.loads(line)) for line in islice(file, 1, None)]


def _is_unchanged(header: dict[str, Any], dataset: Dataset) -> bool:
    return "excused" not in header and header["digests"] == [dataset.facts.digests, dataset.facts.media_fingerprints]


def _sampled(path: Path, begun: Sources, run: Rereading, folder: RunFolder) -> list[Place]:
    """Where the records of the run's sample are now. Drawn again from changed data, it would be another."""
    if not (header := _header(path, begun)) or _is_unchanged(header, run.dataset) or run.edited is None:
        return []
    # Once a record has been taken out, its line holds another rather than a corrected one.
    earlier, advice = _listed(path), _Advice(folder.noted_faults() if header["total"] == run.dataset.total else ())
    places = [(each.file, each.line, each.entry) for each in earlier if each.file not in run.edited]
    for number in run.edited:
        wanted = Counter(each.digest for each in earlier if each.file == number)
        for record in run.dataset.files[number].records():
            digest = text_digest(record.text.encode(errors="surrogatepass"))
            if wanted[digest] > 0 or record.where in advice.places:
                wanted[digest] -= 1
                places.append((number, record.line, record.entry))
    return places


def _align(
    path: Path, header: dict[str, Any], run: Rereading, reported: Collection[str], skips: bool
) -> Alignment | None:
    """None if the data is as it was, or differs in a way that its digests tell well enough.

    A record may change in any way once the run has `reported` it as bad, since that is the advice. With `skips`, one
    whose media are gone or changed is left out. Otherwise that is an error, which names the file.
    """
    dataset, edited = run.dataset, run.edited
    # Where the list was made from all of the run's files, one that is no longer read has shifted their numbers.
    if _is_unchanged(header, dataset) or edited is None or (run.unread and "excused" not in header):
        return None
    earlier, alignment = _listed(path), Alignment(header["label_sum"])
    today, faults = list(dataset.whole.listing()), {place_of(fault): fault for fault in dataset.skipped}
    advice = _Advice(reported)

    def where(record: Listed) -> str:
        return Record(dataset.files[record.file].path, record.line, "", record.entry).where

    matches = _matches(earlier, today)
    new, following = set(range(len(today))) - set(matches), 0
    explained = set[int]()  # files whose edit is one that was advised
    for place, (record, index) in enumerate(zip(earlier, matches, strict=True)):
        if record.fault:
            alignment.lost[place] = record, record.fault
            alignment.order.append(0)
            continue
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
            cause = f"{changed or 'it was taken out'} since {BEGAN}."
            alignment.lost[place] = record, faults.get(where(record), f"{where(record)}: {cause}")
        alignment.order.append(index or 0)
        following = following if index is None else index + 1
    for record in (today[index] for index in sorted(new)):
        if record.file in edited and where(record) not in advice.places:
            return None
        explained.add(record.file)
        alignment.left_out.append(f"{where(record)}: {NO_PLACE}")
    if edited - explained:
        return None
    _refuse_wholesale_loss(alignment)
    return alignment.divided(header["trained"], header["held_out"]) if dataset.split else alignment


def _cause(fault: str) -> str:
    return fault.partition(": ")[2]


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
    lost = [(record, fault) for record, fault in alignment.lost.values() if not record.fault]
    if len({tuple(map(tuple, record.media)) for record, _ in lost}) > 1 and 2 * len(lost) > len(alignment.order):
        raise UserError(
            f"{len(lost):,} of the run's {len(alignment.order):,} records have lost their media, which is too many to "
            f"skip. Put them back, or choose another output. The first: {lost[0][1]}"
        )
