import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vltrain.data.packing import Segment, pack
from vltrain.inputs.encoded import Span
from vltrain.models.batch import Media

MEDIA = [Media(str(tokens), (), tokens, np.zeros(0)) for tokens in (2, 4, 6)]


def feature_ids(item):
    return [-100 * item.tokens - row for row in range(item.tokens)]


@st.composite
def segments(draw):
    """Any stretch of a sequence of text and two-tile images, with what the decoder must see at each place."""
    wanted, spans, media = [1], [], []
    for item in draw(st.lists(st.none() | st.sampled_from(MEDIA), max_size=5)):
        for offset in (0, item.tokens // 2) if item else ():
            spans.append(Span(len(media), offset, len(wanted), item.tokens // 2))
            wanted += [*feature_ids(item)[offset:][: item.tokens // 2], 7]
        media += [item] if item else []
        wanted.append(len(wanted))
    start = draw(st.integers(0, len(wanted) - 1))
    wanted = wanted[start : draw(st.integers(start + 1, len(wanted)))]
    positions = np.tile(np.arange(len(wanted)), (3, 1))
    return Segment(np.maximum(wanted, 0), positions, np.array([len(wanted) - 1]), start, spans, media), wanted


@given(st.lists(segments(), min_size=1, max_size=4))
def test_every_place_gets_its_own_token_or_feature(drawn):
    batch = pack([segment for segment, _ in drawn])
    features = np.array([feature for item in batch.media for feature in feature_ids(item)], dtype=np.int64)
    seen = batch.tokens.numpy().copy()
    seen[batch.media_rows.numpy()] = features[batch.feature_rows.numpy()]
    assert seen.tolist() == [value for _, wanted in drawn for value in wanted]
    assert batch.rows.tolist() == (np.cumsum(batch.lengths) - 1).tolist()
    assert len({item.key for item in batch.media}) == len(batch.media)
