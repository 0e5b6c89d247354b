"""The same metrics for A and B. Answers that lack one, as those of `vltrain generate` do, are scored here."""

from collections.abc import Sequence

from vltrain.errors import UserError
from vltrain.training.compare.pairing import Pair
from vltrain.training.evaluation.coverage import JUDGE_METRIC
from vltrain.training.evaluation.metrics.rows import question_in, whole_of
from vltrain.training.report.rows import Row, is_generated, where_of


def _held(rows: Sequence[Row]) -> dict[str, None]:
    return dict.fromkeys(whole_of(name) for row in rows for name in row.get("metrics", ()))


def with_same_metrics(pairs: Sequence[Pair], asked: Sequence[str]) -> tuple[list[Pair], list[str]]:
    """Also gives what the user should know of it. `asked` are metrics as a recipe spells them, or their fields."""
    first, second = _held([pair.a for pair in pairs]), _held([pair.b for pair in pairs])
    scorable = [pair for pair in pairs if _is_scorable(pair.a) and _is_scorable(pair.b)]
    wanted = [each if ":" in each else whole_of(each) for each in asked] or [*(first | second)]
    if not wanted and scorable and not all(JUDGE_METRIC in row for pair in pairs for row in pair[:2]):
        has_json = any(pair.a["reference"].lstrip().startswith(("{", "[", "```", "<tool_call>")) for pair in scorable)
        wanted = ["exact_match", *["json_field_accuracy"] * has_json]
    lacking = [each for each in dict.fromkeys(wanted) if not (each in first and each in second)]
    if not lacking or not scorable:
        return list(pairs), []

    # These import torch, which takes seconds.
    from vltrain.inputs.response_format import ResponseFormat
    from vltrain.training.evaluation.answer_metrics import AnswerMetric, Context, is_answer_metric, score_answer
    from vltrain.training.evaluation.comparison import read_answer, read_reference

    metrics = [AnswerMetric(each) for each in lacking if is_answer_metric(each)]

    def scored(row: Row, other: Row, held: dict[str, None]) -> Row:
        own = [each for each in metrics if each.name not in held or each.source_digest]
        if not own or not _is_scorable(row):
            return row
        accepted = {row["reference"], *row.get("references", ()), *other.get("references", ())}
        references = sorted({read_reference(text, ResponseFormat()).compared for text in accepted})
        answer = read_answer(row["answer"], ResponseFormat())
        context = Context(question_in(row), reasoning=row.get("reasoning", answer.reasoning))
        new = score_answer(own, answer.compared, references, context, where_of(row))
        merged = {key: row.get(key, {}) | new.get(key, {}) for key in ("metrics", "metric_weights")}
        return {**row, **merged, "lower_is_better": [*row.get("lower_is_better", ()), *new.get("lower_is_better", ())]}

    pairs = [pair._replace(a=scored(pair.a, pair.b, first), b=scored(pair.b, pair.a, second)) for pair in pairs]
    for failure in filter(None, (each.take_failure() for each in metrics)):
        raise UserError(f"{failure} An answer file holds no `record`, so a metric that needs one needs vltrain eval.")
    names = ", ".join(each.name for each in metrics)
    return pairs, [f"Scored now, from the answers and references in the files: {names}."] if names else []


def _is_scorable(row: Row) -> bool:
    return is_generated(row) and isinstance(row.get("reference"), str) and isinstance(row.get("answer"), str)
