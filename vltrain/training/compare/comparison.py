"""Two evaluations' metrics, and the records that changed, as one object that JSON can hold."""

from collections.abc import Sequence
from typing import Any

from vltrain.errors import UserError, suggestion
from vltrain.training.compare.intervals import CONFIDENCE, Estimate, estimate
from vltrain.training.compare.pairing import Pair, clusters, has_digests, pair_rows
from vltrain.training.compare.reading import Results, eval_command, read_results
from vltrain.training.compare.scoring import with_same_metrics
from vltrain.training.compare.statistics import statistics_of
from vltrain.training.evaluation.coverage import COUNTS
from vltrain.training.evaluation.metrics.rows import finite, question_in, whole_of, without_fields
from vltrain.training.report.marking import Marking, scores_of
from vltrain.training.report.rows import Row, answer_of, has_failed, place_of, reference_of, where_of

_MEASURED_BY = {"macro_f1": "accuracy", "correlation": "mse"}  # these have no score by record
_PLACES = 5


def compare(first: str, second: str, metrics: Sequence[str] = (), seed: int = 0) -> dict[str, Any]:
    """Differences are `second` less `first`. With `metrics`, only those are shown, and they alone mark the records."""
    a, b = read_results(first), read_results(second)
    pairs, relabelled = pair_rows(a.rows, b.rows)
    if not pairs:
        raise UserError(_nothing_in_common(a, b, len(relabelled)))
    pairs, notes = with_same_metrics(pairs, metrics)
    groups, statistics = clusters(pairs), statistics_of(pairs)
    marking = Marking([row for pair in pairs for row in pair[:2]])
    # A run's other metrics are over all its records, and so compare only if those are the same.
    logged = [name for name in a.logged if len(a.rows) == len(b.rows) == len(pairs) and _is_number(name, a, b)]
    if any(pair.a["tokens"] != pair.b["tokens"] for pair in pairs if "tokens" in pair.a and "tokens" in pair.b):
        notes.append("The loss is left out, since the two count a text's tokens differently.")
        statistics, logged = {k: v for k, v in statistics.items() if k != "loss"}, [k for k in logged if k != "loss"]
    if metrics:
        names = _chosen([each.rpartition(":")[2] for each in metrics], [*statistics, *logged])
        statistics, logged = {k: v for k, v in statistics.items() if k in names}, [k for k in logged if k in names]
    elif lacking := set(map(whole_of, marking.names)) - {"loss", *map(whole_of, [*statistics, *logged])}:
        notes.append(f"Left out, since only one of the two has it: {', '.join(sorted(lacking))}.")
    estimates = {name: Estimate(a.logged[name], b.logged[name], None, None) for name in logged}
    estimates |= estimate(statistics, groups, seed)
    counts = {name: each.records for name, each in statistics.items()}
    deciding = {_MEASURED_BY.get(name, name) if name not in marking.names else name for name in statistics}
    deciding = deciding - {"loss"} or deciding  # it changes for every record, also where the answer doesn't
    return {
        **{key: _described(side, len(pairs)) for key, side in (("a", a), ("b", b))},
        **{"records": len(pairs), "clusters": max(groups) + 1, "confidence": CONFIDENCE, "seed": seed},
        "metrics": {
            name: _metric(each, marking.sign(name), counts.get(name, len(pairs))) for name, each in estimates.items()
        },
        **_changes(pairs, marking, deciding),
        "notes": [*notes, *_cautions(a, b, pairs, relabelled)],
    }


def _is_number(name: str, *sides: Results) -> bool:
    return name not in COUNTS and all(isinstance(side.logged.get(name), float) for side in sides)


def _chosen(asked: Sequence[str], known: Sequence[str]) -> set[str]:
    for name in asked:
        if not any(name in (each, whole_of(each)) for each in known):
            cure = suggestion(name, known) if known else "Compare files that vltrain eval --output has written."
            raise UserError(f"the two don't both have {name}. {cure}")
    return {each for each in known if each in asked or whole_of(each) in asked}


def _nothing_in_common(a: Results, b: Results, relabelled: int) -> str:
    commands = [
        eval_command(f"MODEL_{key.upper()}" if side.step is None else side.name, f"{key}.jsonl")
        for key, side in (("a", a), ("b", b))
    ]
    return (
        f"none of the {len(a.rows)} records of {a.name} has the question, the media and the reference of one of the "
        f"{len(b.rows)} of {b.name}{f', though {relabelled} differ in the reference alone' * (relabelled > 0)}. "
        "Evaluate both on one FILE that neither was trained on:\n  "
        + "\n  ".join([*commands, "vltrain compare a.jsonl b.jsonl"])
    )


def _described(side: Results, common: int) -> dict[str, Any]:
    own = {"records": len(side.rows), "only_here": len(side.rows) - common}
    return {"name": side.name, "step": side.step, "why": side.why, **own}


def _metric(found: Estimate, sign: int, records: int) -> dict[str, Any]:
    """On a few records a bootstrap's interval is too narrow, so a verdict needs the permutation test too."""
    difference, verdict = finite(found.b - found.a), None
    if found.interval and found.p_value is not None and difference is not None:
        is_clear = found.p_value < 1 - CONFIDENCE and not found.interval[0] <= 0 <= found.interval[1]
        verdict = "unclear" if not is_clear else "better" if sign * difference > 0 else "worse"
    values = {"a": finite(found.a), "b": finite(found.b), "difference": difference}
    tested = {"interval": found.interval and list(found.interval), "p_value": found.p_value, "verdict": verdict}
    return {**values, **tested, "lower_is_better": sign < 0, "records": records}


def _changes(pairs: Sequence[Pair], marking: Marking, metrics: set[str]) -> dict[str, Any]:
    """A record that is neither fixed nor broken may still have a better or a worse score."""
    found: dict[str, list[tuple[Any, dict[str, Any]]]] = {kind: [] for kind in ("fixed", "broken", "better", "worse")}
    both = {(True, True): 0, (False, False): 0}
    for pair in pairs:
        shared = metrics & scores_of(pair.a).keys() & scores_of(pair.b).keys()
        marks = marking.is_right(pair.a, shared), marking.is_right(pair.b, shared)
        gain = tuple(y - x for x, y in zip(marking.merit(pair.a, shared), marking.merit(pair.b, shared), strict=True))
        if marks in both:
            both[marks] += 1
        if marks.count(False) == 1:
            found["fixed" if marks[0] is False else "broken"].append((place_of(pair.b), _change(pair, shared)))
        elif any(gain) and True not in marks:
            size = [-abs(each) for each in gain]
            found["better" if gain > (0,) * len(gain) else "worse"].append((size, _change(pair, shared)))
    return {
        "marked_by": list(without_fields({name: own for name, own in marking.targets.items() if name in metrics})),
        **{kind: [each for _, each in sorted(own, key=lambda each: each[0])] for kind, own in found.items()},
        "both_right": both[True, True],
        "both_wrong": both[False, False],
        "different_answers": sum(answer_of(pair.a).strip() != answer_of(pair.b).strip() for pair in pairs),
    }


def _change(pair: Pair, metrics: set[str]) -> dict[str, Any]:
    def side(row: Row) -> dict[str, Any]:
        place = {key: row[key] for key in ("file", "line", "record") if key in row}
        scores = {name: score for name, score in scores_of(row).items() if name in metrics}
        return {**place, "answer": answer_of(row), "scores": scores}

    record = {"question": question_in(pair.b), "media": pair.b["media"], "reference": reference_of(pair.b)}
    return {**record, "a": side(pair.a), "b": side(pair.b)}


def _cautions(a: Results, b: Results, pairs: Sequence[Pair], relabelled: Sequence[Pair]) -> list[str]:
    sides = [pair.a for pair in pairs], [pair.b for pair in pairs]
    cut = [sum(row.get("finish_reason") == "length" for row in rows) for rows in sides]
    failed = [sum(map(has_failed, rows)) for rows in sides]
    by_name = not has_digests([*a.rows, *b.rows])
    places = [where_of(row) for row in sorted((pair.b for pair in relabelled), key=place_of)]
    cautions = {
        f"Left out, since the reference has changed: {len(places)} record(s), at {', '.join(places[:_PLACES])}"
        f"{' and more' * (len(places) > _PLACES)} in B. To count them, evaluate both on one file.": places,
        "A and B word their question differently.": any(
            question_in(pair.a).strip() != question_in(pair.b).strip() for pair in pairs
        ),
        "Images and videos were matched by their names, since a file has no digests of them.": by_name,
        f"Answers cut at the length limit: {cut[0]} in A, and {cut[1]} in B.": any(cut),
        f"Records lost to an error: {failed[0]} in A, and {failed[1]} in B.": any(failed),
    }
    return [text for text, applies in cautions.items() if applies]
