"""How a model writes its thoughts and its tool calls."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self


class ThoughtFormat(NamedTuple):
    start: str
    end: str


class CallFormat(NamedTuple):
    start: str
    end: str
    syntax: Literal["json", "xml", "gemma4"]  # of the name and the arguments
    padding: str = "\n"  # inside the tags, and between two calls
    quote: str = ""  # around a string, in Gemma's syntax


THINK, GEMMA4_THOUGHT = ThoughtFormat("<think>", "</think>"), ThoughtFormat("<|channel>thought", "<channel|>")
JSON_CALL = CallFormat("<tool_call>", "</tool_call>", "json")
XML_CALL = JSON_CALL._replace(syntax="xml")
GEMMA4_CALL = CallFormat("<|tool_call>", "<tool_call|>", "gemma4", padding="", quote='<|"|>')
TAGS = frozenset([*THINK, *GEMMA4_THOUGHT, *JSON_CALL[:2], *GEMMA4_CALL[:2], GEMMA4_CALL.quote])

# By vLLM's and SGLang's names.
REASONING_PARSERS = {"qwen3": THINK, "deepseek_r1": THINK, "gemma4": GEMMA4_THOUGHT, "none": None}
TOOL_CALL_PARSERS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), JSON_CALL),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), XML_CALL),
    "gemma4": GEMMA4_CALL,
}


@dataclass(frozen=True)
class ResponseFormat:
    """Any model can be taught to write `<think>`, so every format has tags for a thought.

    Unless it `separates_thoughts`, they stay in the text that is served. Even so, a call inside a thought is no call,
    and metrics set the thought aside.
    """

    thought: ThoughtFormat = THINK
    call: CallFormat = JSON_CALL
    separates_thoughts: bool = False
    begins_in_thought: bool = False  # even where neither the prompt nor the model writes the opening tag

    @classmethod
    def of(cls, template: str) -> Self:
        """From the tags in a chat template's source."""
        thought = next((each for each in (GEMMA4_THOUGHT, THINK) if any(tag in template for tag in each)), None)
        is_xml = XML_CALL.start in template and "<function=" in template
        call = GEMMA4_CALL if GEMMA4_CALL.start in template else XML_CALL if is_xml else JSON_CALL
        return cls(thought or THINK, call, separates_thoughts=thought is not None)

    def with_parsers(self, reasoning: str | None, tool_call: str | None) -> Self:
        """Those that are named take the place of the template's."""
        own = self if tool_call is None else replace(self, call=TOOL_CALL_PARSERS[tool_call])
        if reasoning is None:
            return own
        thought = REASONING_PARSERS[reasoning]
        if thought is None:
            return replace(own, separates_thoughts=False)
        return replace(own, thought=thought, separates_thoughts=True, begins_in_thought=reasoning == "deepseek_r1")
