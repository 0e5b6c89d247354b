"""Whether a recipe's `new_tokens` suit its model, its chat template and its records."""

import logging
from collections.abc import Callable, Collection

from vltrain.checkpoint.folder import ModelFolder, NewToken
from vltrain.checkpoint.loading import some_of
from vltrain.checkpoint.new_tokens import all_new_tokens, with_new_tokens
from vltrain.data.dataset import Dataset
from vltrain.errors import UserError, located
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.tokenizer import Vocabulary, check_text
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tuning.trainable_tokens import sampled_records

logger = logging.getLogger(__name__)

_MEDIA_TAGS = ("<image>", "<video>")


def pipeline_with_new_tokens(
    recipe: Recipe, folder: ModelFolder, pipeline_of: Callable[[ModelFolder], Pipeline]
) -> Pipeline:
    """Those with which the recipe's own template frames turns become special, as a published template's markers are."""
    texts, where = recipe.new_tokens, recipe.where("new_tokens")
    if not texts:
        return pipeline_of(folder)
    with located(where):
        _check_list(recipe)
        grown = with_new_tokens(folder, list(map(NewToken, texts)))
    pipeline = pipeline_of(grown)
    vocabulary, markers = pipeline.vocabulary, pipeline.format.tokenizer.aliases
    fresh = {vocabulary.decode([number], False) for number in grown.new_rows.keys() - folder.new_rows.keys()}
    earlier = {token.text for token in all_new_tokens(folder)}
    special = {text for text, token in vocabulary.added.items() if token.special} - earlier
    with located(where):
        for text in texts:
            _check_token(text, special, markers, text in fresh and not recipe.chat_template)
            if text in fresh and text not in markers:
                _check_spacing(text, vocabulary)
    if known := [text for text in texts if text not in fresh]:
        logger.info("The model has %s already, so only the rows are trained.", ", ".join(map(repr, known)))
    if not (framing := fresh & markers.keys()):
        return pipeline
    return pipeline_of(with_new_tokens(folder, [NewToken(text, text in framing) for text in texts]))


def _check_list(recipe: Recipe) -> None:
    if recipe.tune.language == "frozen":
        raise UserError("new_tokens are part of the language model. Set tune.language to lora or full.")
    seen = set()
    for text in map(check_text, recipe.new_tokens):
        if not text.strip():
            raise UserError(f"the new token {text!r} is {'only white space' if text else 'empty'}. Remove it.")
        if text in seen:
            raise UserError(f"new_tokens lists {text!r} twice. Correct or remove one of them.")
        seen.add(text)


def _check_token(text: str, special: Collection[str], markers: Collection[str], keeps_template: bool) -> None:
    if tag := next((tag for tag in _MEDIA_TAGS if tag in text), None):
        raise UserError(f"{text!r} can't be a new token, since {tag} stands for media in a record. Spell it otherwise.")
    if text in special:
        raise UserError(
            f"{text!r} is one of the model's special tokens, which answers don't show. Remove it from new_tokens. To "
            "train its rows under LoRA, name it under tune.lora.trainable_tokens."
        )
    if keeps_template and text in markers:
        raise UserError(
            f"the model's chat template writes {text!r}, so as a new token it would change every prompt. Spell it "
            "otherwise."
        )
    for marker in markers:
        if marker != text and (marker in text or (text in marker and text in markers)):
            raise UserError(f"the new token {text!r} overlaps the template's marker {marker}. Spell it otherwise.")


def _check_spacing(text: str, vocabulary: Vocabulary) -> None:
    """Some tokenizers take what follows an added token for the start of a text, and so put a space before it."""
    if vocabulary.decode(vocabulary.ids_of(f"{text}1", False), False).endswith(f"{text} 1"):
        raise UserError(
            f"the model's tokenizer would put a space after each {text!r}, and the model would learn to write it. In a "
            'copy of the model, set "legacy" to false in tokenizer_config.json if it has that key. Or do without '
            "new_tokens."
        )


def check_records(recipe: Recipe, data: Dataset) -> None:
    """By the text of some evenly spaced records."""
    if not recipe.new_tokens:
        return
    pipeline, where = data.pipeline, recipe.where("new_tokens")
    markers, vocabulary = pipeline.format.tokenizer.aliases, pipeline.vocabulary
    seen, count = set[int](), 0
    for index, item in sampled_records(data):
        count += 1
        seen.update(token for encoded in item.sequences for token in encoded.tokens.tolist())
        typed = "".join(turn.text for conversation in item.conversations for turn in conversation)
        if both := next((text for text in recipe.new_tokens if text in markers and text in typed), None):
            raise UserError(
                f"{where}: the chat template writes {both!r}, which makes it a marker that no record can hold, but "
                f"{data.record(index).where} does. Take it out of one of them. A system prompt can go in data.system."
            )
    unseen = [text for text in recipe.new_tokens if seen.isdisjoint(vocabulary.ids_of(text, False))]
    if unseen and (count == len(data) or len(unseen) == len(recipe.new_tokens)):
        logger.warning(
            "%s: none of %d training records holds %s. Check the spelling, or the model won't learn it.",
            *(where, count, some_of(list(map(repr, unseen)))),
        )
