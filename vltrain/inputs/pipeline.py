"""The input pipeline that training, evaluation and serving share."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vltrain.checkpoint.folder import EXPORT_FORMAT, SETTINGS_FILE, Files, ModelFolder
from vltrain.checkpoint.new_tokens import token_settings
from vltrain.checkpoint.score_head import score_settings, with_score_config
from vltrain.errors import TooLong, UserError
from vltrain.inputs.chat_format import PROMPT, WHOLE, ChatFormat, Framing
from vltrain.inputs.conversation import Conversation, Turn, sources
from vltrain.inputs.encoded import Encoded, Span
from vltrain.inputs.processors import PROCESSORS
from vltrain.inputs.processors.base import MediaLayout, MediaSettings
from vltrain.inputs.rendering.answers import RenderedAnswer, Stretch, render_answers
from vltrain.inputs.run_settings import RunSettings
from vltrain.inputs.tokenizer import Tokenized, Vocabulary, check_text
from vltrain.models.batch import Media


class _Draft(NamedTuple):
    """A sequence, while answers are still added to it."""

    text: str
    tokenized: Tokenized
    answers: list[RenderedAnswer]

    def holds(self, answer: RenderedAnswer) -> bool:
        """Whether it has the answer's text behind the tokens that serving makes of its prompt."""
        return self.text.startswith(answer.text[: answer.end]) and (
            answer.opens_with_own_text or not self.tokenized.straddles(answer.start)
        )


class Pipeline:
    def __init__(
        self, folder: ModelFolder, settings: MediaSettings | None = None, chat_template: str | None = None
    ) -> None:
        self.folder, self.run_settings = folder, RunSettings.of(folder)
        self.vocabulary = Vocabulary(folder)
        settings = settings or MediaSettings()
        settings = replace(settings, bit_depth=settings.bit_depth or self.run_settings.bit_depth)
        self.processor = PROCESSORS[folder.family.processor](folder, self.vocabulary, settings)
        for token in self.processor.feature_tokens:
            if token not in self.vocabulary.added:
                raise UserError(f"the tokenizer of {folder.name} lacks {token}. Use the one that belongs to the model.")
        self.format = ChatFormat(folder, self.vocabulary, self.processor, chat_template)
        self._feature_ids = [self.vocabulary.id_of(token) for token in self.processor.feature_tokens]

    @cached_property
    def fingerprint(self) -> str:
        """Covers all that decides a conversation's tokens."""
        folder, vocabulary = self.folder, self.vocabulary
        settings = (folder.raw_config, folder.config.decoder.score, self.format.stop_ids, vocabulary.named)
        described = (settings, self.processor.export_files(), self.processor.sampling, self.format.template.source)
        depth = str(self.processor.settings.bit_depth or "")  # which decides whether an image is refused
        return hashlib.sha256((ascii(described) + depth + vocabulary.backend.to_str()).encode()).hexdigest()

    def encode_prompt(self, conversation: Conversation, framing: Framing = PROMPT, limit: int | None = None) -> Encoded:
        """By default up to where the model's answer begins. Reads only the media's headers.

        A caller's messages get the run's system prompt and question, where they have none. What is certain to exceed
        `limit` tokens is refused before it is tokenised.
        """
        conversation = self.run_settings.completed(conversation)
        layouts = self.processor.layouts(sources(conversation))
        _refuse_beyond(limit, len(conversation) + sum(layout.tokens for layout in layouts))
        self._check_characters(limit, sum(len(turn.text) for turn in conversation))
        text = self.format.render(conversation, [layout.text for layout in layouts], framing)
        if framing.tools or framing.variables or any(turn.fields for turn in conversation):
            self._check_characters(limit, len(self.format.tokenizer.alias_pattern.sub("", text)))
        if not len(encoded := self.encode_sealed(text, [], layouts)):
            raise UserError("the conversation is rendered as no text at all. Give it some.")
        return encoded

    def _check_characters(self, limit: int | None, characters: int) -> None:
        _refuse_beyond(limit, characters // self.vocabulary.longest_token)

    def encode_example(self, conversation: Conversation) -> Encoded:
        """The conversation, with its answers marked for training. Reads only the media's headers.

        Each answer follows the prompt that serving would give it. One that the template rewrites in later prompts
        therefore gets a branch of its own.
        """
        layouts, tokenizer = self.processor.layouts(sources(conversation)), self.format.tokenizer
        media_texts, drafts = [layout.text for layout in layouts], list[_Draft]()
        for answer in render_answers(self.format, conversation, media_texts):
            if draft := next((each for each in drafts if each.holds(answer)), None):
                draft.answers.insert(0, answer)
                continue
            text = answer.text[: answer.end] if drafts else answer.text
            draft = _Draft(text, tokenizer.encode(text), [answer])
            drafts.append(
                draft if draft.holds(answer) else draft._replace(tokenized=tokenizer.encode(text, answer.start))
            )
        if not drafts:
            return self.encode_sealed(self.format.render(conversation, media_texts, WHOLE), [], layouts)
        first, *branches = (
            self._laid_out(tokenized, [each for answer in answers for each in answer.stretches], layouts, answers)
            for _, tokenized, answers in drafts
        )
        return replace(first, branches=branches) if branches else first

    def encode_whole(self, conversation: Conversation, limit: int | None = None) -> Encoded:
        """As it is rendered, with no generation prompt: what a score or an embedding is taken from."""
        return self.encode_prompt(conversation, WHOLE, limit)

    def encode_scored(self, conversation: Conversation, limit: int | None = None, is_trained: bool = False) -> Encoded:
        """If it `is_trained`, all of a closing answer that is scored must reach the model, its thought included."""
        head = self.folder.config.decoder.score
        is_dropped = head and head.drops_answer and len(conversation) > 1 and conversation[-1].role == "assistant"
        framing = WHOLE._replace(needs_answer=is_trained)
        return self.encode_prompt(conversation[:-1] if is_dropped else conversation, framing, limit)

    def ids_of(self, text: str, limit: int | None = None, add_special_tokens: bool = True) -> list[int]:
        """Without the template, as transformers tokenises it. With no turns to keep apart, markers count as such."""
        self._check_characters(limit, len(text))
        return self.vocabulary.ids_of(check_text(text), add_special_tokens)

    def encode_text(
        self, text: str | Sequence[int], limit: int | None = None, add_special_tokens: bool = True
    ) -> Encoded:
        ids = self.ids_of(text, limit, add_special_tokens) if isinstance(text, str) else text
        ids = ids if isinstance(ids, Sequence) else []
        _refuse_beyond(limit, len(ids))
        size = self.folder.config.decoder.vocabulary
        if not ids or not all(type(token) is int and 0 <= token < size for token in ids):
            raise UserError(f"an input must be text that is not empty, or a list of token ids from 0 to {size - 1}.")
        return Encoded(np.array(ids), np.tile(np.arange(len(ids)), (3, 1)), np.zeros(len(ids), bool), (), ())

    def media(self, encoded: Encoded) -> list[Media]:
        return [self.processor.media(layout) for layout in encoded.layouts]

    def export_files(self, with_frame_sampling: bool = True, run: RunSettings | None = None) -> Files:
        """What an export must hold for any tool to prepare inputs, and stop, as this pipeline does."""
        processor = self.processor
        if not with_frame_sampling:
            processor = type(processor)(self.folder, self.vocabulary, replace(processor.settings, video=None))
        files: dict[str, Any] = dict(processor.export_files())
        settings = {"format": EXPORT_FORMAT, **files.get(SETTINGS_FILE, {}), **(run or RunSettings()).stored()}
        settings |= token_settings(self.folder)
        if head := self.folder.config.decoder.score:
            config = files.get("config.json", self.folder.raw_config)
            files["config.json"] = with_score_config(config, head, self._padding_that_never_ends_a_conversation())
            settings |= score_settings(head)
        return {
            **files,
            **self.format.template.export_files(),
            "generation_config.json": self._generation_config(),
            SETTINGS_FILE: settings,
        }

    def _padding_that_never_ends_a_conversation(self) -> int | None:
        """transformers scores the last token that isn't padding. Told of none, it takes the very last, as we do."""
        padding, probe = self.vocabulary.named.get("pad_token"), [Turn("user", ("a",)), Turn("assistant", ("b",))]
        endings = [self.encode_whole(turns).tokens[-1] for turns in (probe[:1], probe)]
        return None if padding is None or self.vocabulary.id_of(padding) in endings else self.vocabulary.id_of(padding)

    def _generation_config(self) -> dict[str, object]:
        # transformers rebuilds a config that carries this flag from config.json, and so would lose the stop tokens.
        config = {key: value for key, value in self.folder.generation_config.items() if key != "_from_model_config"}
        return {**config, "eos_token_id": self.format.stop_ids}

    def encode_sealed(self, text: str, stretches: Sequence[Stretch], layouts: Sequence[MediaLayout]) -> Encoded:
        """Sealed text (see `MarkedTokenizer`) with its media written out, and the characters to train."""
        return self._laid_out(self.format.tokenizer.encode(text), stretches, layouts)

    def _laid_out(
        self,
        tokenized: Tokenized,
        stretches: Sequence[Stretch],
        layouts: Sequence[MediaLayout],
        answers: Sequence[RenderedAnswer] = (),
    ) -> Encoded:
        """The tokens may end before the last of the `layouts`."""
        if (largest := tokenized.ids.max(initial=0)) >= self.folder.config.decoder.vocabulary:
            raise UserError(
                f"the text holds {self.vocabulary.decode([largest], False)!r}, a token that the model lacks."
            )
        weights, ends = np.zeros(len(tokenized.ids), np.float32), tokenized.offsets[:, 1]
        for start, end, weight in stretches:
            weights[(ends > start) & (tokenized.offsets[:, 0] < end)] = weight
        weights[:1] = 0  # nothing comes before the first token to predict it from

        # So far each run of features is one token.
        slots = np.flatnonzero(tokenized.is_marker & np.isin(tokenized.ids, self._feature_ids))
        runs = [(index, run) for index, layout in enumerate(layouts) for run in layout.runs][: len(slots)]
        layouts = layouts[: runs[-1][0] + 1] if runs else []
        repeats = np.ones(len(weights), dtype=np.int64)
        repeats[slots] = [run.length for _, run in runs]
        places = np.cumsum(repeats) - repeats
        starts = places[slots].tolist()
        positions = np.tile(np.arange(repeats.sum()), (3, 1))
        spans, offsets = [], [0] * len(layouts)
        for start, (index, run) in zip(starts, runs, strict=True):
            spans.append(Span(index, offsets[index], start, run.length))
            offsets[index] += run.length
            if run.positions is not None:
                end = start + run.length
                positions[:, start:end] = positions[0, start] + run.positions
                positions[:, end:] += run.positions.max() + 1 - run.length
        weights = np.repeat(weights, repeats)
        return Encoded(
            np.repeat(tokenized.ids, repeats),
            positions,
            weights > 0,
            spans,
            layouts,
            weights if any(each.weight not in (0, 1) for each in stretches) else None,
            [(answer.place, int(places[(ends > answer.start).argmax()])) for answer in answers],
        )


def _refuse_beyond(limit: int | None, least_tokens: int) -> None:
    if limit is not None and least_tokens > limit:
        raise TooLong(f"the input's {least_tokens} or more tokens exceed the limit of {limit}. Shorten it.")
