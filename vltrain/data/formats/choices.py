"""The options of a multiple-choice question: where a table keeps them, how they are asked, and which one is right."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

from vltrain.errors import UserError

LIST_COLUMNS = ("choices", "options", "answer_choices", "answer_options")
ANSWER_COLUMNS = (
    *("answer_key", "answer_letter", "answer_index", "answer_idx", "correct_answer", "correct_option"),
    *("correct_choice", "correct_choice_idx", "correct_index", "correct", "gold", "cop"),
)
FORMS = {
    "answer_letter": "an option's letter",
    "answer_text": "an option's text",
    "answer_from_0": "an index from 0",
    "answer_from_1": "an index from 1",
}
"""The keys of `data.columns` that name the answer's column, and say what it holds."""
INSTRUCTION = "Answer with the option's letter from the given choices directly."  # as LLaVA and lmms-eval ask

_STEMS = ("option_", "option", "choice_", "choice", "op")
_SERIES = (
    list(ascii_lowercase),
    *([stem + letter for letter in ascii_lowercase] for stem in _STEMS),
    *([f"{stem}{number}" for number in range(first, first + 26)] for first in (0, 1) for stem in _STEMS),
)
OPTION_COLUMNS = frozenset(LIST_COLUMNS).union(*_SERIES)
_MARK = r"(?:\({0}\)|{0}[.):](?=\s))\s*"
_LETTERS = re.compile(r"[(\[]?([A-Za-z])[.)\]]?|([A-Z](?:[ ,;/]*[A-Z])+)")

Meanings = Mapping[str, frozenset[int]]
"""For each of the `FORMS` that an answer may have, the options that it then chooses."""


def option_columns(names: Collection[str]) -> list[str]:
    """Such as A, B, C and D, among these names in snake case."""
    runs = (list(takewhile(names.__contains__, series)) for series in _SERIES if series[1] in names)
    return next((run for run in runs if run), [])


class Options(NamedTuple):
    texts: Sequence[str]
    labels: Sequence[str] = ()  # the table's own, as ARC has them

    @staticmethod
    def of(cells: Sequence[str], labels: Sequence[str] = ()) -> "Options":
        """A table is as wide as its longest list, and MMBench fills the rest with `nan`."""
        texts = [cell.strip() for cell in cells]
        while texts and texts[-1] in ("", "nan"):
            texts.pop()
        if "" in texts:
            raise UserError(f"option {texts.index('') + 1} is empty, and a later one is not. Fill it in.")
        if len(texts) > len(ascii_uppercase):
            raise UserError(f"it has {len(texts)} options, and the letters end at 26. Name their column as the input.")
        marks = [
            re.match(_MARK.format(letter), text, re.I) for letter, text in zip(ascii_uppercase, texts, strict=False)
        ]
        if len(texts) > 1 and all(marks):
            texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True) if mark]
        return Options(texts, labels[: len(texts)])

    def listed_after(self, question: str) -> str:
        """Nothing if the question lists them already."""
        lettered = list(zip(ascii_uppercase, self.texts, strict=False))
        if all(
            re.search(rf"(?<!\w){_MARK.format(letter)}{re.escape(text)}", question, re.I) for letter, text in lettered
        ):
            return ""
        return "\n".join([*(f"{letter}. {text}" for letter, text in lettered), INSTRUCTION])

    def meanings(self, answers: Sequence[str]) -> Meanings:
        """Of one right option, or of a list of them."""
        first, *others = map(self._meanings, answers)
        forms = [form for form in first if all(form in each for each in others)]
        return {form: first[form].union(*(each[form] for each in others)) for form in forms}

    def _meanings(self, answer: str) -> Meanings:
        if (answer := answer.strip()) in self.labels:
            return {"answer_letter": frozenset([self.labels.index(answer)])}
        # Of two options that are alike, the first stands for both.
        alike = [at for at, text in enumerate(self.texts) if text.casefold() == answer.casefold()]
        found = {"answer_text": [at for at in alike if self.texts[at] == answer][:1] or alike[:1]}
        if letters := _LETTERS.fullmatch(answer):
            places = [ascii_uppercase.index(each) for each in letters[0].upper() if each.isalpha()]
            is_word = answer.isalpha() and places != sorted(set(places))
            found["answer_letter"] = [] if is_word else places
        for at, (letter, text) in enumerate(zip(ascii_uppercase, self.texts, strict=False)):
            if answer.endswith(text) and re.fullmatch(_MARK.format(letter), answer.removesuffix(text), re.I):
                found["answer_letter"] = [at]
        if number := re.fullmatch(r"([0-9]{1,2})(\.0)?", answer):  # pandas writes 2.0 in a column with gaps
            found |= {"answer_from_0": [int(number[1])], "answer_from_1": [int(number[1]) - 1]}
        is_option = range(len(self.texts)).__contains__
        return {form: frozenset(places) for form, places in found.items() if places and all(map(is_option, places))}

    def letters(self, answers: Sequence[str], form: str | None, column: str) -> str:
        """`form` is that of its file. Without one, the answer must mean the same in every form that it may have."""
        meanings, shown = self.meanings(answers), ", ".join(answers)[:80]
        if form and form in meanings:
            meanings = {form: meanings[form]}
        elif form:  # a number that doesn't fit is a slip, or shows that the form is wrong
            meanings = {} if any(map(str.isdecimal, answers)) else meanings
        if not meanings:
            forms = FORMS[form] if form else "a letter, an index or the text"
            raise UserError(
                f"the answer '{shown}' is not {forms} among the {len(self.texts)} options. Correct it, or say under "
                f"data.columns what the column holds: {', '.join(FORMS)}. If it holds free text, name the options' "
                "column there as the input, or as unused."
            )
        if len(chosen := set(meanings.values())) > 1:
            raise UserError(
                f"the answer '{shown}' may be {' or '.join(map(FORMS.__getitem__, meanings))}. Say which under "
                f"data.columns, or with --column: {' or '.join(f'{{{each}: {column}}}' for each in meanings)}."
            )
        return ", ".join(ascii_uppercase[at] for at in sorted(chosen.pop()))


def proven_form(answers: Iterable[Meanings]) -> str | None:
    """The one that fits every answer which a rival form fits, and more, as a 0 rules out counting from 1."""
    rows: dict[str, set[int]] = {form: set() for form in FORMS}
    for row, meanings in enumerate(answers):
        for form in meanings:
            rows[form].add(row)
    for form, own in sorted(rows.items(), key=lambda each: (-len(each[1]), "from" not in each[0])):
        rivals = [other for name, other in rows.items() if name != form and other & own]
        is_needed = rivals or "from" in form or own == set().union(*rows.values())
        if own and is_needed and all(other < own for other in rivals):
            return form
    return None
