"""How well an answer's boxes cover the reference's."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from vltrain.inputs.boxes import NUMBER, THOUSANDTHS, numbers_in
from vltrain.inputs.coordinates import find_coordinates

Box = Sequence[float]

_CORNER = rf"[(\[]\s*{NUMBER}\s*,\s*{NUMBER}\s*[)\]]"
# The families' tags are special tokens, which an answer's text lacks.
_UNTAGGED = re.compile(
    rf"{_CORNER}\s*,\s*{_CORNER}|{NUMBER}(?:\s*,\s*{NUMBER}){{3}}|(?P<spaced>{NUMBER}(?:(?: {NUMBER}){{3}})+)"
)
_NAMED = re.compile(
    rf"""\b([xy]_?(?:[0-4]|min|max)?|left|right|top|bottom|w(?:idth)?|h(?:eight)?)["']?\s*(?:=|:\s*["']?)\s*({NUMBER})"""
    r"|[{}]"
)
_AXES = dict(zip("xlrytbwh", "xxxyyywh", strict=True))  # by a name's first letter
_EMPTY_LIST = re.compile(r"\[\s*\]")


def box_iou(answer: str, reference: str) -> float | None:
    """Boxes are paired so that the sum is largest, and one that is left over on either side counts as 0."""
    given, right = boxes_in(answer), boxes_in(reference)
    if not right:
        return float(not given) if _EMPTY_LIST.search(reference) else None
    if not given:
        return 0.0
    from scipy.optimize import linear_sum_assignment  # it takes half a second

    overlaps = [[_iou(first, second) for second in right] for first in given]
    pairs = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    return sum(overlaps[row][column] for row, column in pairs) / max(len(given), len(right))


def _iou(first: Box, second: Box) -> float:
    shared = _area([*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])])
    return shared / (_area(first) + _area(second) - shared) if shared else float(first == second)


def _area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def boxes_in(text: str) -> list[Box]:
    """In any family's notation. Points and outlines are passed over."""
    boxes = list(_named_boxes(text))
    for found in reversed(list(find_coordinates(text))):
        is_corners = found.form != "points" or "box" in text[max(found.start - 12, 0) : found.start]
        if len(found.order) == 4 and is_corners and found.form != "named":
            boxes.append(found.values)
        text = f"{text[: found.start]}|{text[found.start + len(found.text) :]}"
    for each in _UNTAGGED.finditer(text):
        boxes += _run_together(each[0].split()) if each["spaced"] else [numbers_in(each[0])]
    return boxes


def _named_boxes(text: str) -> Iterator[Box]:
    """Two corners, or one and a size, in any order and among other fields. A brace or a repeated name ends a box."""
    values: dict[str, float] = {}
    for name, number in _NAMED.findall(f"{text.lower()}}}"):
        if not name or name in values:
            x, y, w, h = ([value for key, value in values.items() if _AXES[key[0]] == axis] for axis in "xywh")
            if len(x) == len(y) == 2:
                yield [min(x), min(y), max(x), max(y)]
            elif len(x) == len(y) == len(w) == len(h) == 1:
                yield [x[0], y[0], x[0] + w[0], y[0] + h[0]]
            values = {}
        if name:
            values[name] = float(number)


def _run_together(words: list[str]) -> Iterator[Box]:
    """Without its tags, the bottom of one of MiniCPM-V's boxes and the left of the next are written as one number."""
    left = words[0]
    for start, end in pairwise(range(0, len(words), 3)):
        top, right, bottom = words[start + 1 : end + 1]
        box = [left, top, right]
        if end + 1 < len(words):
            bottom, left = _parted(bottom, float(top), float(words[end + 2]))
        yield [float(each) for each in (*box, bottom)]


def _parted(digits: str, top: float, next_right: float) -> tuple[str, str]:
    """The most even cut that leaves two proper boxes."""
    cuts = sorted(range(1, len(digits) * digits.isdigit()), key=lambda cut: abs(2 * cut - len(digits) - 0.5))
    for bottom, left in ((digits[:cut], digits[cut:]) for cut in cuts):
        if left == str(int(left)) and top <= int(bottom) <= THOUSANDTHS[1] and int(left) <= next_right:
            return bottom, left
    return digits, digits
