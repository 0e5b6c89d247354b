"""The input pipeline that training, evaluation and serving share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vltrain.checkpoint.export import Files
from vltrain.checkpoint.folder import EXPORT_FORMAT, SETTINGS_FILE, ModelFolder
from vltrain.errors import UserError
from vltrain.inputs.chat_format import ChatFormat
from vltrain.inputs.conversation import Conversation, sources
from vltrain.inputs.encoded import Encoded, Span
from vltrain.inputs.processors import PROCESSORS
from vltrain.inputs.processors.base import MediaLayout, MediaSettings
from vltrain.inputs.tokenizer import Vocabulary
from vltrain.models.batch import Media


class Pipeline:
    def __init__(
        self, folder: ModelFolder, settings: MediaSettings | None = None, chat_template: str | None = None
    ) -> None:
        self.folder = folder
        self.vocabulary = Vocabulary(folder)
        self.processor = PROCESSORS[folder.family.processor](folder, self.vocabulary, settings or MediaSettings())
        for token in self.processor.feature_tokens:
            if token not in self.vocabulary.added:
                raise UserError(f"the tokenizer of {folder.name} lacks {token}. Use the one that belongs to the model.")
        self.format = ChatFormat(folder, self.vocabulary, self.processor, chat_template)
        self._feature_ids = [self.vocabulary.id_of(token) for token in self.processor.feature_tokens]

    def encode_prompt(self, conversation: Conversation) -> Encoded:
        """Up to where the model's answer begins. Reads only the media's headers."""
        layouts = self.processor.layouts(sources(conversation))
        text = self.format.render(conversation, [layout.text for layout in layouts], generation_prompt=True)
        return self._encode(text, [], layouts)

    def encode_example(self, conversation: Conversation) -> Encoded:
        """The whole conversation, with its answers marked for training. Reads only the media's headers."""
        layouts = self.processor.layouts(sources(conversation))
        text, answers = self.format.render_with_answers(conversation, [layout.text for layout in layouts])
        return self._encode(text, answers, layouts)

    def media(self, encoded: Encoded) -> list[Media]:
        return [self.processor.media(layout) for layout in encoded.layouts]

    def export_files(self, with_frame_sampling: bool = True) -> Files:
        """What an export must hold for any tool to prepare inputs, and stop, as this pipeline does."""
        processor = self.processor
        if not with_frame_sampling:
            processor = type(processor)(self.folder, self.vocabulary, replace(processor.settings, video=None))
        files: dict[str, Any] = dict(processor.export_files())
        return {
            **files,
            **self.format.template.export_files(),
            "generation_config.json": self._generation_config(),
            SETTINGS_FILE: {"format": EXPORT_FORMAT, **files.get(SETTINGS_FILE, {})},
        }

    def _generation_config(self) -> dict[str, object]:
        # transformers rebuilds a config that carries this flag from config.json, and so would lose the stop tokens.
        config = {key: value for key, value in self.folder.generation_config.items() if key != "_from_model_config"}
        return {**config, "eos_token_id": self.format.stop_ids}

    def _encode(self, text: str, answers: Sequence[tuple[int, int]], layouts: Sequence[MediaLayout]) -> Encoded:
        tokenized = self.format.tokenizer.encode(text)
        if (largest := tokenized.ids.max(initial=0)) >= self.folder.config.decoder.vocabulary:
            raise UserError(
                f"the text holds {self.vocabulary.decode([largest], False)!r}, a token that the model lacks."
            )
        trained = np.zeros(len(tokenized.ids), dtype=bool)
        for start, end in answers:
            trained |= (tokenized.offsets[:, 1] > start) & (tokenized.offsets[:, 0] < end)
        trained[:1] = False  # nothing comes before the first token to predict it from

        # So far each run of features is one token.
        slots = np.flatnonzero(tokenized.is_marker & np.isin(tokenized.ids, self._feature_ids))
        runs = [(index, run) for index, layout in enumerate(layouts) for run in layout.runs]
        repeats = np.ones(len(trained), dtype=np.int64)
        repeats[slots] = [run.length for _, run in runs]
        starts = (np.cumsum(repeats) - repeats)[slots].tolist()
        positions = np.tile(np.arange(repeats.sum()), (3, 1))
        spans, offsets = [], [0] * len(layouts)
        for start, (index, run) in zip(starts, runs, strict=True):
            spans.append(Span(index, offsets[index], start, run.length))
            offsets[index] += run.length
            if run.positions is not None:
                end = start + run.length
                positions[:, start:end] = positions[0, start] + run.positions
                positions[:, end:] += run.positions.max() + 1 - run.length
        return Encoded(np.repeat(tokenized.ids, repeats), positions, np.repeat(trained, repeats), spans, layouts)
