import dataclasses
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pydantic import BaseModel

from vltrain.data.packing import Segment
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.graphs import Carried
from vltrain.engine.worker.input_message import InputMessage
from vltrain.engine.worker.runner import ModelInput
from vltrain.errors import TooLong, UserError
from vltrain.inputs.encoded import Span
from vltrain.models.batch import Media
from vltrain.parallel.codec import decode, encode
from vltrain.platform.device import Choice
from vltrain.training.run.checkpoints import Progress

TEXT = st.text(st.characters() | st.sampled_from("\ud83d\ude00\udcff"), max_size=5)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
DTYPES = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.unicode_string_dtypes()
ARRAYS = arrays.arrays(DTYPES, SHAPES)
TENSORS = st.builds(
    lambda values, dtype: torch.tensor(values).to(dtype),
    arrays.arrays(np.float32, SHAPES),
    st.sampled_from([torch.bfloat16, torch.float32, torch.int64, torch.bool]),
)
ATOMS = st.none() | st.booleans() | st.integers() | st.integers(1 << 64) | TEXT | st.binary() | TEXT.map(Path)
KEYS = ATOMS | st.tuples(ATOMS, ATOMS) | st.frozensets(ATOMS, max_size=2)
VALUES = st.recursive(
    KEYS
    | st.floats()
    | st.sets(KEYS, max_size=3)
    | ARRAYS
    | ARRAYS.map(np.transpose)
    | arrays.floating_dtypes().flatmap(arrays.from_dtype)
    | TENSORS
    | TENSORS.filter(torch.Tensor.dim).map(lambda tensor: tensor[..., ::2])
    | st.builds(TooLong, TEXT, st.none() | TEXT)
    | st.builds(Progress, evaluation=st.dictionaries(st.text(), st.floats(), max_size=2)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=2)
        | st.builds(Choice, inner, inner)
        | st.builds(Span, inner, inner, inner, inner)
    ),
    max_leaves=8,
)


def spelled(value):
    """A form in which equal means the same classes and bits throughout."""
    if isinstance(value, torch.Tensor):
        content = value.dtype, value.shape, repr(value.tolist())
    elif isinstance(value, np.ndarray | np.generic):
        content = value.dtype, value.shape, value.tobytes()
    elif isinstance(value, BaseModel):
        content = value.model_fields_set, spelled(dict(value))
    elif dataclasses.is_dataclass(value) or isinstance(value, UserError):
        content = spelled(vars(value)), isinstance(value, UserError) and value.args
    elif isinstance(value, dict):
        content = spelled(list(value.items()))
    elif isinstance(value, list | tuple):
        content = list(map(spelled, value))
    else:
        content = value if isinstance(value, set | frozenset) else repr(value)
    return type(value), content


@given(st.lists(VALUES, min_size=3, max_size=6))
def test_a_value_arrives_as_it_was_sent(value):
    assert spelled(decode(encode(value))) == spelled(value)


def test_options_keep_their_paths_and_which_of_them_were_given():
    options = EngineOptions(chat_template=Path("own.jinja"), lora_modules={"a": Path("b"), "c": "d"})
    assert spelled(decode(encode(options))) == spelled(options)


def test_a_signal_arrives_as_itself():
    assert decode(encode(signal.SIGTERM)) is signal.SIGTERM


def test_arrays_arrive_aligned_and_can_be_written_to():
    for array in decode(encode([np.zeros(3, np.int8), np.zeros(3, np.float64)])):
        assert array.flags.writeable and array.flags.aligned


@dataclasses.dataclass
class Foreign:
    pass


@pytest.mark.parametrize("value", [Foreign(), Counter(), print, partial(print), Span, np.array([None]), range(2)])
def test_any_other_value_is_refused_by_its_class(value):
    with pytest.raises(TypeError, match=f"({type(value).__name__}|object) can't go between ranks"):
        encode({"inside": [value]})


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("builtins:print", ["text"]),
        ("vltrain.errors:suggestion", ["word", []]),  # a function of ours
        ("vltrain.training.run.folder:RunFolder", ["folder"]),  # a class of ours that is no data
        ("vltrain.training.run.folder:Path", ["folder"]),  # another's class, that our module has imported
        ("vltrain.cli.__main__:main", []),
        ("ndarray", ["|O", 0, 1]),
    ],
)
def test_a_message_can_name_nothing_but_data(name, parts):
    with pytest.raises(TypeError, match="can't go between ranks"):
        decode(msgpack.packb({msgpack.ExtType(0, name.encode()): parts}) + bytes(8))


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3), st.booleans()), max_size=4))
def test_a_pass_arrives_as_its_outline(sizes):
    assert len(dataclasses.fields(Segment)) == 6, "a message lists a segment's fields"
    generator = np.random.default_rng(0)
    segments = [
        Segment(
            *(generator.integers(99, size=shape) for shape in (tokens, (3, tokens), rows)),
            start,
            [Span(0, 1, 2, 3)] * has_image,
            [Media("key", ((1, 2, 2),), 4, torch.ones(4, 2))] * has_image,
        )
        for start, (tokens, rows, has_image) in enumerate(sizes)
    ]
    model_input = ModelInput(segments, [[7, 8]] * len(sizes), adapters=[2], carried=Carried([0], torch.tensor([5])))
    assert spelled(decode(encode(InputMessage.of(model_input))).model_input()) == spelled(model_input.outline())
