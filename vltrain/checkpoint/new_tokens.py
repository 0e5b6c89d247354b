"""A model as if it had been published with some more tokens. `Weights` gives their rows, so nothing is copied."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken

from vltrain.checkpoint.folder import SETTINGS_FILE, ModelFolder, NewToken
from vltrain.errors import UserError

_KEY = "new_tokens"  # in an export's settings


def with_new_tokens(folder: ModelFolder, tokens: Sequence[NewToken]) -> ModelFolder:
    """They take the ids after the tokenizer's last: spare rows where the model has them, and else further ones.

    A text that is one token already keeps its id and its rows.
    """
    if not tokens:
        return folder
    backend, rows = folder.load_tokenizer().backend_tokenizer, folder.config.decoder.vocabulary
    backend.no_padding()
    backend.no_truncation()
    pieces = {token: backend.encode(token.text, add_special_tokens=False).ids for token in tokens}
    lacking = [token for token, ids in pieces.items() if len(ids) != 1 or backend.decode(ids, False) != token.text]
    first = max(backend.get_vocab().values()) + 1
    if lacking and first > rows:
        raise UserError(
            f"the tokenizer of {folder.name} has {first} tokens, but the model has rows for only {rows}. Use the "
            "tokenizer that it was published with, and list all other tokens here."
        )
    backend.add_tokens([AddedToken(token.text, special=token.special, normalized=False) for token in lacking])
    for number, token in enumerate(lacking, first):
        # A byte-level tokenizer spells bytes with letters such as é, and takes them for those in an added token too.
        if (
            not pieces[token]
            or backend.token_to_id(token.text) != number
            or backend.decode([number], False) != token.text
        ):
            raise UserError(
                f"the tokenizer of {folder.name} can't keep {token.text!r} as a token, since it would not give the "
                "same text back. Spell it in ASCII, with no space at its start."
            )
    grown = folder.overlaid(_tokenizer_files(folder, json.loads(backend.to_str())) if lacking else {})
    if lacking and first + len(lacking) > rows:
        grown = grown.with_vocabulary(first + len(lacking))
    grown.new_tokens = _each_once([*folder.new_tokens, *tokens])
    grown.new_rows = {**folder.new_rows, **{number: pieces[token] for number, token in enumerate(lacking, first)}}
    return grown


def _tokenizer_files(folder: ModelFolder, state: dict[str, Any]) -> dict[str, Any]:
    """Each file that lists the added tokens. All else in them stays as it was published."""
    added, config = state["added_tokens"], folder.read_json("tokenizer_config.json")
    whole = {**(folder.read_json("tokenizer.json") or state), "added_tokens": added}
    files: dict[str, Any] = {"tokenizer.json": json.dumps(whole, ensure_ascii=False).encode()}
    if "added_tokens_decoder" in config:
        by_id = {str(token["id"]): {key: value for key, value in token.items() if key != "id"} for token in added}
        files["tokenizer_config.json"] = {**config, "added_tokens_decoder": by_id}
    if folder.has("added_tokens.json"):
        files["added_tokens.json"] = {token["content"]: token["id"] for token in added}
    return files


def tokens_beyond(folder: ModelFolder, base: ModelFolder) -> list[NewToken]:
    """Those that another tool has added to the base's tokenizer, in the order of their ids."""
    known, added = base.load_tokenizer().get_vocab(), sorted(folder.load_tokenizer().added_tokens_decoder.items())
    return [NewToken(token.content, token.special) for _, token in added if token.content not in known]


def listed_tokens(settings: Mapping[str, Any]) -> list[NewToken]:
    """All that runs have added, by an export's or an adapter's settings."""
    try:
        return [NewToken(str(token["text"]), bool(token["special"])) for token in settings.get(_KEY, ())]
    except (LookupError, TypeError):
        raise UserError(f"the {_KEY} in its {SETTINGS_FILE} are damaged. Export it again.") from None


def all_new_tokens(folder: ModelFolder) -> list[NewToken]:
    """Those of earlier runs too, if the folder is an export."""
    return _each_once([*listed_tokens(folder.settings), *folder.new_tokens])


def _each_once(tokens: Iterable[NewToken]) -> list[NewToken]:
    """A later recipe may list a token again, which doesn't change whether it is special."""
    by_text: dict[str, NewToken] = {}
    for token in tokens:
        by_text.setdefault(token.text, token)
    return list(by_text.values())


def token_settings(folder: ModelFolder) -> dict[str, Any]:
    """What `listed_tokens` reads."""
    return {_KEY: [token._asdict() for token in tokens]} if (tokens := all_new_tokens(folder)) else {}
