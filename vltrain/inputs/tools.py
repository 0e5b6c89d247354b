"""Tools and their calls as Qwen writes them: a JSON object with a name and arguments, between tags."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vltrain.errors import UserError
from vltrain.inputs.bounded_json import parse_json

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
REPLY_START, REPLY_END = "<tool_response>", "</tool_response>"
MAX_ARGUMENT_CHARACTERS = 1 << 20


def instructions(tools: Sequence[Mapping[str, Any]]) -> str:
    """For the system turn of a template that doesn't list tools itself."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return (
        f"# Tools\n\nThese functions are available for answering the user:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and arguments as JSON, in this form:\n"
        f'{CALL_START}\n{{"name": NAME, "arguments": OBJECT}}\n{CALL_END}'
    )


def written_call(call: Mapping[str, Any]) -> str:
    return f"{CALL_START}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}"


def read_calls(calls: Any) -> list[dict[str, Any]]:
    """A message's `tool_calls` as templates take them: with the arguments as an object, where OpenAI has a string."""
    try:
        read = []
        for call in calls:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            if isinstance(arguments, str) and len(arguments) > MAX_ARGUMENT_CHARACTERS:
                raise UserError(f"a call's arguments have over {MAX_ARGUMENT_CHARACTERS:,} characters. Shorten them.")
            arguments = parse_json(arguments, "a call's arguments") if isinstance(arguments, str) else arguments
            if not isinstance(name, str) or not isinstance(arguments, dict):
                raise TypeError
            read.append({"id": call.get("id"), "type": "function", "function": {"name": name, "arguments": arguments}})
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError):
        raise UserError(
            'tool_calls must be a list of {"function": {"name": ..., "arguments": ...}}, with a JSON object for the '
            "arguments."
        ) from None
    return read


def read_tools(tools: Sequence[Any]) -> list[dict[str, Any]]:
    """A record's tools, with the keys that the server keeps, in its order, so that both write the same prompt."""
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
        raise UserError('tools must be a list of {"type": "function", "function": {"name": ..., "parameters": ...}}.')
    keys = ("name", "description", "parameters", "strict")
    return [
        {"type": "function", "function": {key: each[key] for key in keys if key in each}} for each in functions if each
    ]
