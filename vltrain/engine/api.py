"""The public engine."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from PIL import Image
from pydantic import BaseModel, ValidationError

from vltrain.data.records.record import Record
from vltrain.engine.frontend.outputs import Answer
from vltrain.engine.frontend.sampling_params import Sampling
from vltrain.engine.frontend.scoring import Pooled, Score
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.offline.answer_file import question_and_reference
from vltrain.engine.offline.json_schema import held_to, is_pydantic, schema_of
from vltrain.engine.offline.records import as_records
from vltrain.engine.options import EngineOptions
from vltrain.engine.service import Service
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation, parse_conversation
from vltrain.inputs.media.images import ImageSource
from vltrain.platform.paths import typed_path

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Row = Mapping[str, Any]
"""A training record, in any shape that a data file may have."""


class Engine:
    """Generates, scores and embeds with a model, an adapter, a checkpoint or a run folder.

    Calls from several threads share its batches. The keyword options are the server's flags with underscores,
    such as `dtype` and `tensor_parallel_size`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._service = Service(os.fspath(model), EngineOptions.of(options))

    def chat(self, conversations: Iterable[Messages | Row], model: str | None = None, **sampling: Any) -> list[Answer]:
        """An answer to each list of messages or training record, in order. A record's own answer is left out.

        The keywords are the chat route's, such as `max_tokens`, and `response_format` may be a pydantic class.
        `model` names one of the engine's `lora_modules`, here and in the other methods.
        """
        served = self._served(model)
        listed = _listed(conversations, "chat takes a list of conversations or records", "chat([messages])", str)
        settings, kind = _sampling(served, sampling)
        prompts = []
        for number, each in enumerate(_with_records(listed, served), 1):
            with located(where := f"conversation {number}"):
                prompts.append((where, served.prompt(_question(each, served), settings)))
        return [_with_parsed(answer, answer, kind) for answer in self._service.answers(served, prompts, settings)]

    def stream(self, messages: Messages | Row, model: str | None = None, **sampling: Any) -> Iterator[Answer]:
        """One answer, in pieces as they are made. Dropping the iterator cancels the rest."""
        served = self._served(model)
        settings, kind = _sampling(served, sampling)
        prompt = served.prompt(_question(_with_records([messages], served)[0], served), settings)

        def pieces() -> Iterator[Answer]:
            text = ""
            for piece in self._service.stream(served, prompt, settings):
                text += piece
                yield _with_parsed(piece, text, kind) if piece.finish_reason else piece

        return pieces()

    def score(self, inputs: Iterable[Messages | Row | str], model: str | None = None) -> list[Score]:
        """The raw logits for each conversation, record, or text without a template.

        Answers to one prompt share its pass.
        """
        served = self._served(model)
        served.score_head()  # refuses a model without one before any input is read
        return self._service.scores(served, _pooled(served, inputs, "score"))

    def embed(self, inputs: Iterable[Messages | Row | str], model: str | None = None) -> list[list[float]]:
        """The last token's final state for each conversation, or text without a template, with a length of 1."""
        served = self._served(model)
        return self._service.embeddings(served, _pooled(served, inputs, "embed"))

    def encode_image(self, image: str | Path | bytes | Image.Image, model: str | None = None) -> dict[str, Any]:
        """A message part that holds the image's embeddings, and stands in for its pixels with this model."""
        source = ImageSource(typed_path(image) if isinstance(image, str | Path) else image)
        features = self._service.features(self._served(model), source)
        return {"type": "image_embeds", "image_embeds": features, "image_sizes": source.size}

    def _served(self, model: str | None) -> ServedModel:
        catalog = self._service.catalog
        return catalog.base if model is None else catalog.adapter(model)

    def close(self) -> None:
        """Fail the requests under way, and stop the other ranks."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _listed(inputs: Iterable[Any], takes: str, example: str, *refused: type) -> list[Any]:
    """One conversation or one record can be iterated over too, but is no list of them."""
    if hasattr(inputs, "itertuples"):  # a DataFrame would give its columns' names
        inputs = inputs.to_dict("records")  # type: ignore[attr-defined]
    listed = list(inputs)
    is_message = (isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in listed)
    if isinstance(inputs, str | Mapping) or any(is_message) or any(isinstance(each, refused) for each in listed):
        raise UserError(f"{takes}. For a single one, write {example}.")
    return listed


def _with_records(inputs: list[Any], served: ServedModel) -> list[Any]:
    """With a `Record` for each mapping, read with the run's columns, question and system prompt."""
    rows = [each for each in inputs if isinstance(each, Mapping)]
    records = iter(as_records(rows, served.pipeline.run_settings) if rows else ())
    return [next(records) if isinstance(each, Mapping) else each for each in inputs]


def _question(given: Messages | Record, served: ServedModel) -> Conversation:
    if isinstance(given, Record):
        return question_and_reference(given.conversation(served.pipeline.processor, label_answers=True))[0]
    return parse_conversation(given, Path())


def _sampling(served: ServedModel, fields: dict[str, Any]) -> tuple[Sampling, type[BaseModel] | None]:
    if is_pydantic(kind := fields.get("response_format")):
        return served.sampling(fields | held_to(schema_of(kind))), kind
    return served.sampling(fields), None


def _with_parsed(answer: Answer, text: str, kind: type[BaseModel] | None) -> Answer:
    """One answer that was cut, or that a validator refuses, must not cost the caller all the others."""
    if kind and not answer.tool_calls:
        try:
            answer.parsed = kind.model_validate_json(text)
        except ValidationError as error:
            cause = "it was cut, so raise max_tokens" if answer.finish_reason == "length" else error.errors()[0]["msg"]
            logger.warning("An answer is no %s, and its parsed is None: %s.", kind.__name__, cause)
    return answer


def _pooled(served: ServedModel, inputs: Iterable[Messages | Row | str], method: str) -> list[Pooled]:
    listed = _listed(inputs, f"{method} takes a list of conversations, records or texts", f"{method}([it])")
    sequences = []
    for number, each in enumerate(_with_records(listed, served), 1):
        with located(where := f"input {number}"):
            if not isinstance(each, Record):
                parsed = each if isinstance(each, str) else parse_conversation(each, Path())
            elif each.is_pair:
                raise UserError("it is a pair, which has two results. Give each of its answers as a conversation.")
            else:
                parsed = each.conversation(served.pipeline.processor)
            sequences.append(Pooled.of(parsed, served, is_scored=method == "score", where=where))
    return sequences
