"""What `vltrain check` says of the data."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby

import numpy as np
from rich.console import Console
from rich.text import Text

from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.data.split import among
from vltrain.data.transform import NO_RECORD, Transform
from vltrain.errors import UserError
from vltrain.inputs.conversation import sources
from vltrain.training.export.probes import probed_records
from vltrain.training.recipe.schema import Recipe
from vltrain.training.starting.preparation import RunInputs

_LISTED, _SAMPLE_CHARACTERS, _TRANSFORMED = 20, 1500, 16
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def shown(text: str) -> str:
    """A record's text may not steer the terminal."""
    return text.translate(_CONTROLS)


class Faults:
    """Prints each bad record once, as it is found."""

    def __init__(self) -> None:
        self.seen: dict[str, None] = {}

    def __call__(self, fault: str) -> None:
        if fault not in self.seen:
            self.seen[fault] = None
            print(shown(fault))


def report_data(recipe: Recipe, inputs: RunInputs, faults: Faults, decode: bool) -> None:
    train, evaluated, settings = inputs.train, inputs.validation, recipe.train
    plan = train.plan(settings.batch_size, settings.seed)
    _describe("Training", train)
    if (
        recipe.data.max_records
        == len(train)
        < (total := train.total - len(train.split.held_out if train.split else ()))
    ):
        print(f"  They are a sample of {total:,} (data.max_records).")
    if mixture := plan.mixture:
        weights = sum(part.weight for part in mixture)
        for source, (records, weight) in zip(recipe.data.sources("train"), mixture, strict=True):
            passes = weight / weights * len(train) / records
            print(f"  {source.path}: {weight / weights:.0%} of an epoch, or {passes:.2g} pass(es) over its {records:,}")
    if evaluated:
        scope = replace(evaluated.scope, sample=None, decode=decode)
        with closing(Dataset(evaluated.files, evaluated.reader, True, scope, faults)) as whole:
            _describe("Validation", whole)
            if train.split:
                print(f"  They are held out of {len(train.whole):,} records (data.validation_split).")
            if len(whole) > len(evaluated):
                print(f"  A sample of {len(evaluated):,} of {evaluated.total:,} is evaluated (eval.max_records).")
            _report_overlap(train, whole)
            _report_shared_media(train, whole)
    steps, per_epoch = recipe.total_steps(len(train)), plan.steps_per_epoch
    print(f"\nSteps: {steps:,} of {settings.batch_size} records, which is {steps / per_epoch:.3g} epoch(s).")
    _show_sample("Sample", train, index := probed_records(train)[0], train.item(index))
    if train.transform:
        _try_transform(train, train.transform, [index, *plan.records_of(1)], faults)


def _spread(values: np.ndarray) -> str:
    least, median, most, largest = np.percentile(values, [0, 50, 95, 100], method="nearest").tolist()
    return f"least {least:,}, median {median:,}, 95% within {most:,}, most {largest:,}"


def _describe(name: str, data: Dataset) -> None:
    formats = ", ".join(dict.fromkeys(file.format for file in data.files))
    shapes = "; ".join(shape for shape, _ in Counter(data.facts.shapes).most_common())
    print(f"\n{name} data: {len(data):,} records and {sum(data.lengths):,} tokens, in {len(data.files)} file(s).")
    print(f"  Format: {formats} ({shapes})")
    print(f"  Length in tokens: {_spread(np.asarray(data.lengths))}")
    if data.facts.estimated:
        print(f"  {data.facts.estimated:,} of the lengths are estimates, of records that are sure to fit.")
    if (media := data.column("media_tokens")).any():
        print(f"  Image tokens, in {np.count_nonzero(media):,} records: {_spread(media[media > 0])}")
    if data.facts.unused:
        print("  Fields that are not used, with the number of records that have them:")
        for field, count in data.facts.unused.items():
            print(f"    {shown(field[:200]):<23} {count:>9,}")
    if (labels := data.reader.spec.labels) and labels.head.problem != "regression":
        counts = sorted(
            zip(labels.head.labels, map(round, data.facts.label_sum), strict=True), key=lambda each: -each[1]
        )
        print("  Class balance:")
        for label, count in counts if len(counts) <= _LISTED else counts[: _LISTED // 2] + counts[-_LISTED // 2 :]:
            print(f"    {shown(label):<24}{count:>9,}  {count / len(data):6.1%}")
        if len(counts) > _LISTED:
            print(f"    Those are the commonest and the rarest of {len(counts):,} classes.")


def _report_overlap(train: Dataset, validation: Dataset) -> None:
    trained, asked = train.column("question"), validation.column("question")
    leaked = np.flatnonzero(np.isin(asked, trained)).tolist()
    cure = ", with the same question and media, so their scores show memory. Remove them." if leaked else "."
    print(f"  {len(leaked):,} validation record(s) also occur in training{cure}")
    for index in leaked[:_LISTED]:
        print(f"    {validation.record(index).where} is {train.record(int((trained == asked[index]).argmax())).where}")
    if len(leaked) > _LISTED:
        print(f"    and {len(leaked) - _LISTED:,} more")


def _report_shared_media(train: Dataset, validation: Dataset) -> None:
    trained, asked = train.keys(), validation.keys()
    if not (is_media := validation.column("media_tokens")[asked.records] > 0).any():
        return
    is_shared = is_media & among(asked.values, trained.values)
    shared, first = np.unique(asked.values[is_shared], return_index=True)
    kind = "image(s) and video(s)" if validation.facts.has_video else "image(s)"
    count = f"{len(shared):,} of {len(np.unique(asked.values[is_media])):,} validation {kind}"
    cure = f", so the scores of {len(np.unique(asked.records[is_shared])):,} record(s) may show memory:"
    print(f"  {count} also occur in training, whatever their question{cure if len(shared) else '.'}")
    for place in np.flatnonzero(is_shared)[np.sort(first)[:_LISTED]]:
        other = trained.records[(trained.values == asked.values[place]).argmax()]
        print(f"    that of {validation.record(int(asked.records[place])).where} in {train.record(int(other)).where}")
    if len(shared) > _LISTED:
        print(f"    and {len(shared) - _LISTED:,} more")


def _try_transform(data: Dataset, transform: Transform, indices: Sequence[int], faults: Faults) -> None:
    """Each record twice, to see whether the result depends on anything but the arguments."""
    is_shown, is_repeatable = False, True
    for index in list(dict.fromkeys(indices))[:_TRANSFORMED]:
        try:
            item, again = (transform.item(data, index, 1) for _ in range(2))
            is_repeatable &= _content(item) == _content(again)
        except UserError as fault:
            if str(fault).endswith(NO_RECORD):
                raise
            faults(str(fault))
            continue
        if not is_shown:
            _show_sample(f"After {transform.name}", data, index, item)
            is_shown = True
    if not is_repeatable:
        print(
            f"\n{transform.name} gives other results when it is called again, so the run can't be repeated. Draw all "
            "that is random from its second argument."
        )


def _content(item: Item) -> list[bytes]:
    return [*(each.tokens.tobytes() for each in item.sequences), *(each.digest() for each in sources(item.turns))]


def _show_sample(title: str, data: Dataset, index: int, item: Item) -> None:
    vocabulary = data.pipeline.vocabulary
    meaning = "the token that is scored" if data.pipeline.folder.config.decoder.score else "the trained tokens"
    print(f"\n{title}, {data.record(index).where}, with {meaning} in ⟦ ⟧:")
    for place, (encoded, rows) in enumerate(zip(item.sequences, item.rows, strict=True)):
        start = 0
        if item.sides[place] in item.sides[:place]:
            start = min(item.shared[place], rows[0] + 1)
            print(f"An earlier answer, which the template rewrites later, is trained after the first {start:,} tokens:")
        kinds = np.where(encoded.trained, -1, 0)  # -1 is marked, 0 is other text, and media count from 1
        if not encoded.trained.any():
            kinds[rows] = -1
        for number, span in enumerate(encoded.spans, 1):
            kinds[span.start : span.start + span.length] = number
        text = Text()
        marked = zip(kinds[start:].tolist(), encoded.tokens[start:].tolist(), strict=True)
        for kind, run in groupby(marked, lambda each: each[0]):
            tokens = [token for _, token in run]
            piece = shown(vocabulary.decode(tokens[:1] if kind > 0 else tokens, False))
            if len(piece) > _SAMPLE_CHARACTERS:
                piece = f"{piece[: _SAMPLE_CHARACTERS // 2]} … {piece[-_SAMPLE_CHARACTERS // 2 :]}"
            if kind < 0:
                text.append(f"⟦{piece}⟧", "bold green")
            elif kind > 0:
                text.append(f"{piece}*{len(tokens)}", "dim")
            else:
                text.append(piece)
        Console(soft_wrap=True).print(text)
