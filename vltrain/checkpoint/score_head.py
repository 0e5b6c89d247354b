"""A score head in config.json, under the keys of transformers' sequence classifiers."""

import re
from typing import Any

from vltrain.errors import UserError
from vltrain.models.heads import Problem, ScoreConfig

_SUFFIX = "ForSequenceClassification"
_PROBLEM_TYPES: dict[Problem, str] = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
    "reward": "regression",
}


def read_score_config(config: dict[str, Any], settings: dict[str, Any]) -> ScoreConfig | None:
    """`settings` are an export's own. A single output is a reward, unless `task: classify` made it."""
    if not any(str(name).endswith(_SUFFIX) for name in config.get("architectures") or ()):
        return None
    try:
        named = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(min(config.get("num_labels", 2), 10**5))}
        labels = tuple(str(named[str(index)]) for index in range(len(named) or 1))
    except (LookupError, TypeError):
        raise UserError("id2label must name the outputs 0, 1 and so on. Restore the published file.") from None
    is_ours, stated = settings.get("task") == "classify", config.get("problem_type")
    problem = next((ours for ours, theirs in _PROBLEM_TYPES.items() if theirs == stated), None)
    return ScoreConfig(labels, "reward" if len(labels) == 1 and not is_ours else problem or "single_label", is_ours)


def score_settings(head: ScoreConfig) -> dict[str, Any]:
    """What an export's own settings must say for `read_score_config` to give this head again."""
    return {"task": "classify" if head.drops_answer else "reward"}


def with_score_config(config: dict[str, Any], head: ScoreConfig, padding: int | None) -> dict[str, Any]:
    architecture = str((config.get("architectures") or [""])[0])
    return {
        **{key: value for key, value in config.items() if key not in ("num_labels", "_num_labels")},
        "architectures": [re.sub("For[A-Z].*", "", architecture) + _SUFFIX],
        "id2label": {str(index): name for index, name in enumerate(head.labels)},
        "label2id": {name: index for index, name in enumerate(head.labels)},
        "problem_type": _PROBLEM_TYPES[head.problem],
        **({} if "text_config" in config else {"pad_token_id": padding}),
    }
