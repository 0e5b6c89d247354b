import json

from hypothesis import given
from hypothesis import strategies as st

from vltrain.engine.frontend.tool_call_parser import ToolCallParser

FRAGMENTS = ["<tool_call>", "</tool_call>", "<tool_", "\n", " ", "a", '"', "\\", "{", '{"name": "f"}', '{"name": "g"}']
TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def read(pieces):
    reader = ToolCallParser({"f"}, several=True)
    results = [reader.add(piece, last=index == len(pieces)) for index, piece in enumerate(pieces, 1)]
    return "".join(text for text, _ in results), [json.loads(call.arguments) for _, calls in results for call in calls]


@given(TEXT, st.integers(1, 9))
def test_pieces_read_as_the_whole_does_and_no_text_is_lost(text, size):
    content, calls = read([text])
    assert read([text[start : start + size] for start in range(0, len(text) + 1, size)]) == (content, calls)
    assert calls or content == text


@given(st.lists(st.dictionaries(TEXT, TEXT, max_size=2), min_size=1, max_size=3))
def test_any_arguments_come_back(arguments):
    calls = [f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': each})}\n</tool_call>" for each in arguments]
    assert read(list("\n".join(["So:", *calls]))) == ("So:", arguments)


def test_text_on_both_sides_of_a_call_stays_apart():
    assert read(['Sure.\n<tool_call>{"name": "f"}</tool_call>\nDone\n']) == ("Sure.\nDone", [{}])
