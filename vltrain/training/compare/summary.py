"""A comparison as text for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from vltrain.training.evaluation.metrics.rows import without_fields
from vltrain.training.report.rows import where_of

_WIDTH, _LEAD = 100, 30
_HEADINGS = {
    "fixed": "Fixed (wrong in A, right in B)",
    "broken": "Broken (right in A, wrong in B)",
    "better": "Other records that score better in B, the largest change first",
    "worse": "Other records that score worse in B, the largest change first",
}


def summary(results: Sequence[Mapping[str, Any]], shown: int) -> str:
    """With up to `shown` records in each list. Several comparisons, of one A, end in a table of them all."""
    parts = [[*_compared(each), "", *_metrics(each), *each["notes"], *_records(each, shown)] for each in results]
    parts += [list(_overview(results))] if len(results) > 1 else []
    lines = [line for part in parts for line in ("", "-" * _WIDTH, *part)][2:]
    # An answer may hold a terminal's control codes.
    return "\n".join("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) for line in lines)


def _compared(result: Mapping[str, Any]) -> Iterator[str]:
    for key in "ab":
        side = result[key]
        step = [] if side["step"] is None else [f"step {side['step']}{f' ({why})' if (why := side['why']) else ''}"]
        yield f"{key.upper()}: " + ", ".join([side["name"], *step, f"{side['records']} records"])
    only = [f"{count} only in {key.upper()}" for key in "ab" if (count := result[key]["only_here"])]
    left_out = f" Left out: {' and '.join(only)}." if only else ""
    yield f"Compared on the {result['records']} records in both.{left_out}"
    if result["clusters"] < result["records"]:
        yield f"Records that share an image or a question count together, as {result['clusters']} independent group(s)."


def _metrics(result: Mapping[str, Any]) -> Iterator[str]:
    if not result["metrics"]:
        yield f"The two have no metric in common, and {result['different_answers']} of their answers differ."
        yield "For metrics, compare the files that vltrain eval --output writes for records with references."
        return
    table = [["metric", "A", "B", "B - A", f"{result['confidence']:.0%} interval", ""]]
    for name, own in result["metrics"].items():
        values = [_number(own["a"]), _number(own["b"]), _number(own["difference"], "+")]
        interval = " to ".join(_number(end, "+") for end in own["interval"] or ())
        verdict = {"better": "B is better", "worse": "B is worse", "unclear": "no clear difference", None: ""}
        if own["interval"] and (min(own["interval"]) > 0 or max(own["interval"]) < 0):
            verdict["unclear"] = "too few changes to tell"  # the permutation test overrules the interval
        remarks = [verdict[own["verdict"]], f"on {own['records']} records" * (own["records"] < result["records"])]
        label = name + " (lower is better)" * own["lower_is_better"]
        table.append([label, *values, interval, ", ".join(filter(None, remarks))])
    yield from _aligned(table)


def _overview(results: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if any(each["a"]["only_here"] for each in results):
        yield "Not all have A's records, so their figures above can't be set in one table."
        return
    names = [name for name in results[0]["metrics"] if all(name in each["metrics"] for each in results)]
    verdicts = {"better": "(better) ", "worse": "(worse) "}
    titles = [results[0]["a"]["name"], *(each["b"]["name"] for each in results)]
    ends = [PurePath(title).name for title in titles]
    table = [["metric", *(ends if len(set(ends)) == len(ends) else titles), ""]]
    for name in names:
        own = [each["metrics"][name] for each in results]
        values = [verdicts.get(each["verdict"], "") + _number(each["b"]) for each in own]
        table.append([name, _number(own[0]["a"]), *values, "lower is better" * own[0]["lower_is_better"]])
    yield from _aligned(table)


def _aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells, remark in table:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), remark]).rstrip()


def _number(value: float | None, sign: str = "") -> str:
    return "none" if value is None else f"{value:{sign}z.4f}"


def _records(result: Mapping[str, Any], shown: int) -> Iterator[str]:
    if result["marked_by"]:
        yield ""
        yield (
            f"By {', '.join(result['marked_by'])}: {len(result['fixed'])} fixed, {len(result['broken'])} broken, "
            f"{result['both_right']} right in both, and {result['both_wrong']} wrong in both."
        )
    for kind, heading in _HEADINGS.items():
        if changes := result[kind]:
            yield from ("", f"{heading}: {len(changes)}")
            for change in changes[:shown]:
                yield from _change(change)
            if len(changes) > shown:
                yield f"  and {len(changes) - shown} more, which --show or --json lists"


def _change(change: Mapping[str, Any]) -> Iterator[str]:
    first, second = (where_of(change[key]) for key in "ab")
    yield f"  {second}{f' ({first} in A)' if first != second else ''}  {_excerpt(' '.join(change['media']))}".rstrip()
    yield f"    question   {_excerpt(change['question'])}"
    texts = [change["reference"], change["a"]["answer"], change["b"]["answer"]]
    start = _start_of_difference(texts[1:])
    if texts[0]:
        yield f"    reference  {_excerpt(texts[0], start)}"
    for key, text in zip("ab", texts[1:], strict=True):
        scores = ", ".join(f"{name} {score:.4g}" for name, score in without_fields(change[key]["scores"]).items())
        yield f"    {key.upper()}          " + "  ".join(
            filter(None, [_excerpt(text, start), scores and f"({scores})"])
        )


def _start_of_difference(texts: Sequence[str]) -> int:
    first, second = (" ".join(text.split()) for text in texts)
    alike = next((place for place, (x, y) in enumerate(zip(first, second, strict=False)) if x != y), 0)
    return alike - _LEAD if alike > _WIDTH - _LEAD and max(len(first), len(second)) > _WIDTH else 0


def _excerpt(text: str, start: int = 0) -> str:
    line = " ".join(text.split())
    start = start if start < len(line) else 0
    return "..." * (start > 0) + line[start : start + _WIDTH] + "..." * (len(line) > start + _WIDTH)
