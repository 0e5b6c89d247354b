import pytest
from hypothesis import given
from hypothesis import strategies as st

from vltrain.checkpoint.folder import ModelFolder
from vltrain.engine.frontend.detokenizer import Detokenizer
from vltrain.inputs.tokenizer import Vocabulary

TEXT = st.text("the é四🙂", min_size=1, max_size=12)


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return Vocabulary(ModelFolder(tiny("llama")))


@given(TEXT, st.none() | TEXT.map(lambda text: text[:2]))
def test_pieces_add_up_to_the_text_before_the_stop(vocabulary, text, stop):
    stream, pieces = Detokenizer(vocabulary, [stop] if stop else []), []
    tokens = vocabulary.backend.encode(text).ids
    for index, token in enumerate(tokens, 1):
        pieces.append(stream.add(token, last=index == len(tokens)))
        if stream.stopped:
            break
    assert "".join(pieces) == (text.partition(stop)[0] if stop else text)
    assert stream.stopped == (stop is not None and stop in text)
