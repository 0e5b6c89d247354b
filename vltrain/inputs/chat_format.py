"""A conversation as marked-up text, and where the answers lie in it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from vltrain.checkpoint.folder import ModelFolder
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation, Part, Turn
from vltrain.inputs.processors.base import Processor
from vltrain.inputs.template import ChatTemplate
from vltrain.inputs.tokenizer import MarkedTokenizer, Vocabulary
from vltrain.inputs.tools import CALL_START, REPLY_END, REPLY_START, instructions, written_call

_QUESTION, _ANSWER = Turn("user", ("probequestion",)), Turn("assistant", ("probeanswer",))
_SYSTEM = Turn("system", ("probesystem",))


class Framing(NamedTuple):
    """What a request says about its prompt, beside the messages."""

    generation_prompt: bool = True
    continues: bool = False  # the prompt ends inside the last message
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = {}


PROMPT, WHOLE = Framing(), Framing(generation_prompt=False)


class ChatFormat:
    """Learns from a few trial renderings how the template opens and closes turns."""

    def __init__(self, folder: ModelFolder, vocabulary: Vocabulary, processor: Processor, template: str | None) -> None:
        self.template = ChatTemplate(folder, vocabulary.named, template)
        self._processor = processor

        def trial(*turns: Turn, prompt: bool = False, **more: Any) -> str:
            return self.template.render([self._message(turn, lambda text: text) for turn in turns], prompt, more)

        history, prompt = trial(_QUESTION, _ANSWER, _QUESTION), trial(_QUESTION, prompt=True)
        before, _, after = history.partition(_ANSWER.text)
        closers = [token for token in vocabulary.added if token.strip() and after.lstrip().startswith(token)]
        if not closers:
            raise UserError(
                f"the chat template of {folder.name} ends no answer with a special token, so the model could not learn "
                "to stop. Name another Jinja file under the recipe's chat_template."
            )
        self.end_of_turn = max(closers, key=len)
        self._closing = after[: after.index(self.end_of_turn)] + self.end_of_turn
        gap = before.removeprefix(prompt)
        self.answer_gap = gap if gap.isspace() else ""  # what the template, not the answer, puts after the prompt

        # Qwen3's template opens a closing answer with an empty thought, which the model then learns to write.
        opening = trial(_QUESTION, _ANSWER).partition(_ANSWER.text)[0]
        self.answer_opening = opening[len(prompt) :].strip() if opening.startswith(prompt) else ""

        stops = [self.end_of_turn, *processor.stop_tokens]
        listed = (folder.generation_config or folder.raw_config).get("eos_token_id")
        if listed is None:
            stops += [vocabulary.named["eos_token"]] if "eos_token" in vocabulary.named else []
        listed_ids = listed if isinstance(listed, list) else [] if listed is None else [listed]
        if not all(type(token) is int and token >= 0 for token in listed_ids):
            raise UserError(f"the eos_token_id of {folder.name} is {listed!r}. Give token ids, or null.")
        self.stop_ids: list[int] = list(dict.fromkeys([*listed_ids, *map(vocabulary.id_of, stops)]))

        self._writes_tools = False
        with suppress(UserError):
            tool = {"type": "function", "function": {"name": "probetool", "parameters": {}}}
            with_tools = trial(_QUESTION, tools=[tool])
            self._writes_tools = "probetool" in with_tools and CALL_START in with_tools

        self._takes_later_system = False
        with suppress(UserError):
            self._takes_later_system = "probesystem" in trial(_QUESTION, _ANSWER, _SYSTEM, _QUESTION)

        with suppress(UserError):  # not every template takes a system turn
            prompt += trial(_SYSTEM, _QUESTION)
        markers = {
            *(token for token in vocabulary.added if token.strip() and token in history),
            *(token for token, entry in vocabulary.added.items() if entry.special and token in prompt),
            *(vocabulary.named.get(f"{role}_token") for role in ("bos", "eos", "pad", "unk")),
            *(vocabulary.backend.id_to_token(stop) for stop in self.stop_ids),
            *processor.markers,
        }
        self.tokenizer = MarkedTokenizer(vocabulary, [token for token in vocabulary.added if token in markers])

    def render(self, conversation: Conversation, media_texts: Sequence[str], framing: Framing) -> str:
        """Sealed text (see `MarkedTokenizer`), with each image or video written out as `media_texts` says."""
        self.template.check_variables(framing.variables)
        variables, tools = dict(framing.variables), framing.tools or conversation[0].tools
        if not self._writes_tools:
            conversation = _with_tools_as_text(conversation, tools)
        elif tools:
            variables["tools"] = tools
        messages = [self._message(turn, self.tokenizer.escape_all) for turn in conversation]
        variables = {**self.tokenizer.escape_all(variables), "continue_final_message": framing.continues}
        try:
            text = self.template.render(messages, framing.generation_prompt, variables)
        except UserError as error:  # it may quote a message
            raise UserError(self.tokenizer.mend(str(error))) from None
        text = self.tokenizer.seal(self._processor.expand(text, conversation, media_texts))
        for number, turn in enumerate(conversation, 1):
            is_missing = turn.role == "system" and any(
                isinstance(part, str) and part.strip() not in text for part in turn.parts
            )
            if is_missing or (turn.role == "system" and number > 1 and not self._takes_later_system):
                raise UserError(f"the chat template drops message {number}. Give one system message, as the first.")
        return text

    def render_with_answers(
        self, conversation: Conversation, media_texts: Sequence[str]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The whole conversation, and the character range of each trained answer with its end-of-turn token."""
        text = self.render(conversation, media_texts, WHOLE)
        end_of_turn, find_markers = self.tokenizer.aliases[self.end_of_turn], self.tokenizer.alias_pattern.finditer
        marker_ends = [0, *(marker.end() for marker in find_markers(text))]
        answers = []
        for index, turn in enumerate(conversation):
            if turn.role != "assistant" or not turn.trained:
                continue
            if index == 0:
                raise UserError("the conversation opens with an answer. Put a user's turn before it.")
            # Templates may rewrite earlier turns, so the prompt is matched by its markers, not as a prefix.
            prompt = self.render(conversation[:index], media_texts, PROMPT)
            prompt_ends = [0, *(marker.end() for marker in find_markers(prompt))]
            start = marker_ends[min(len(prompt_ends), len(marker_ends)) - 1]
            start += len(os.path.commonprefix([prompt[prompt_ends[-1] :], text[start:]]))  # noqa: RUF071 (not paths)
            if end_of_turn not in text[start:] and index == len(conversation) - 1:
                text += self.tokenizer.seal(self._closing)
            end = text.find(end_of_turn, start)
            if end < 0 or turn.text.strip()[-1:] not in text[start:end] or any(find_markers(text, start, end)):
                raise UserError(
                    f"the chat template doesn't write message {index + 1} where it prompts for it. Use another."
                )
            answers.append((start, end + len(end_of_turn)))
        return text, answers

    def _message(self, turn: Turn, escape: Callable[[Any], Any]) -> dict[str, Any]:
        parts = [escape(part) if isinstance(part, str) else part for part in turn.parts]
        return {"role": turn.role, "content": self._processor.content(parts), **escape(dict(turn.fields))}


def _with_tools_as_text(conversation: Conversation, tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Qwen's format, in plain turns, for a template that would drop tools, calls and replies."""
    turns: list[Turn] = []
    for before, turn in pairwise([None, *conversation]):
        assert turn
        if turn.role == "tool":
            earlier = (*turns.pop().parts, "\n") if before and before.role == "tool" else ()
            turn = Turn("user", _joined(*earlier, f"{REPLY_START}\n", *turn.parts, f"\n{REPLY_END}"))
        elif calls := turn.fields.get("tool_calls"):
            turn = Turn(turn.role, ("\n".join(filter(None, [turn.text, *map(written_call, calls)])),))
        turns.append(turn)
    if tools:
        opening = (*turns.pop(0).parts, "\n\n") if turns[0].role == "system" else ()
        turns.insert(0, Turn("system", _joined(*opening, instructions(tools))))
    return turns


def _joined(*parts: Part) -> tuple[Part, ...]:
    """Neighbouring texts become one part, since some families put a line break between parts."""
    runs = groupby(parts, lambda part: isinstance(part, str))
    return tuple(part for is_text, run in runs for part in (["".join(map(str, run))] if is_text else run))
