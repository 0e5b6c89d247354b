"""`/classify` in vLLM's shape, and `/v1/embeddings` in OpenAI's."""

import base64
import math
import time
import uuid
from typing import Any

import numpy as np

from vltrain.engine.scoring import Input, Pooled
from vltrain.engine.service import Service
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import parse_conversation
from vltrain.serve.protocol import request_fields

MAX_INPUTS = 2048
_NEUTRAL: dict[str, tuple[Any, ...]] = {"add_generation_prompt": (False,), "normalize": (True,)}


def classify(service: Service, body: Any, model_name: str) -> dict[str, Any]:
    fields = request_fields(body, _NEUTRAL)
    head, activates = service.score_head(), fields.pop("use_activation", True)
    if not isinstance(activates, bool):
        raise UserError("use_activation must be true or false.")
    sequences = _sequences(service, fields, is_scored=True)
    data = [
        {
            "index": index,
            "label": score.label,
            "probs": _finite(score.probs if activates and score.probs else score.logits),
            "logits": _finite(score.logits),
            "num_classes": len(score),
            **({"labels": score.labels} if head.problem == "multi_label" else {}),
        }
        for index, score in enumerate(service.scores(sequences))
    ]
    return {"id": f"classify-{uuid.uuid4().hex}", "created": int(time.time()), **_listing(data, sequences, model_name)}


def embeddings(service: Service, body: Any, model_name: str) -> dict[str, Any]:
    width = service.core.pipeline.folder.config.decoder.width
    fields = request_fields(body, {**_NEUTRAL, "dimensions": (width,)})
    if (encoding := fields.pop("encoding_format", "float")) not in ("float", "base64"):
        raise UserError("encoding_format must be float or base64.")
    sequences = _sequences(service, fields, is_scored=False)

    def written(vector: list[float]) -> Any:
        return _finite(vector) if encoding == "float" else base64.b64encode(np.array(vector, "<f4").tobytes()).decode()

    data = [
        {"index": index, "object": "embedding", "embedding": written(vector)}
        for index, vector in enumerate(service.embeddings(sequences))
    ]
    return _listing(data, sequences, model_name)


def _sequences(service: Service, fields: dict[str, Any], is_scored: bool) -> list[Pooled]:
    """`input` is one text or list of ids, or several; `messages` is one conversation, or several."""
    for name in fields.keys() - {"model", "input", "messages"}:
        raise UserError(f"{name} is not supported. Leave it out.")
    if ("input" in fields) == ("messages" in fields):
        raise UserError("give either input or messages.")
    given: Any = fields.get("input", fields.get("messages"))
    several: list[Any] = given if isinstance(given, list) and given and isinstance(given[0], list | str) else [given]
    if len(several) > MAX_INPUTS:
        raise UserError(f"there are {len(several)} inputs, and a request may have {MAX_INPUTS}. Send them in parts.")
    sequences = []
    for index, each in enumerate(several):
        with located(f"input {index}"):
            if "input" in fields and not isinstance(each, str | list):
                raise UserError("it must be text, or a list of token ids.")
            parsed: Input = each if "input" in fields else parse_conversation(each, folder=None)
            sequences.append(service.pooled(parsed, is_scored))
    return sequences


def _finite(values: list[float]) -> list[float | None]:
    """JSON has no NaN, which an overflow in float16 can give."""
    return [value if math.isfinite(value) else None for value in values]


def _listing(data: list[dict[str, Any]], sequences: list[Pooled], model_name: str) -> dict[str, Any]:
    tokens = sum(len(sequence.encoded) for sequence in sequences)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model_name, "data": data, "usage": usage}
