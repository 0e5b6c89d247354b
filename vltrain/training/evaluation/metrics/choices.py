"""Reading the letter that an answer to a multiple-choice question chooses."""

import re
from collections.abc import Mapping
from string import ascii_uppercase

Options = Mapping[str, str]
"""Each option's text by its capital letter."""

_LABEL = re.compile(r"(?<![^\s,;:])[(\[]?([A-Za-z])(?:[.:]\s|[)\]\uff09\uff0e\u3001])")
_MARKUP = re.compile(r"[*`$]|\\(?:text\w*|math\w+|[()\[\]])")
_STATEMENT = re.compile(
    r"\\boxed\{|<answer>|(?:答案|选项?|選択肢)\s*[是为為は]?\s*[:\uff1a]?"
    r"|\b(?:answers?|(?:correct|right|best|my) (?:option|choice|letter|one)s?)\b[\"']?"
    r"(?:[^.:\n]{0,40}?\b(?:is|are|be)\b\s*:?|\s*[:=\uff1a-])"
    r"|\bI(?: would|'d| will|'ll)? (?:choose|pick|select|say|go with)\b"
    r"|(?=(?:\b[A-Z]\b|\([A-Z]\)) is (?:the )?(?:correct|right|best|answer)\b)",
    re.IGNORECASE,
)
_OPENING = re.compile(r"[\s{\"'\u201c]*(?:(?:options?|choices?|letter)\b[\s:]*)?", re.IGNORECASE)
_LETTER = r"[(\[\uff08]?(?<![A-Za-z])[A-Za-z](?![A-Za-z0-9]|['\u2019-]\w|\.[A-Za-z]\.)[)\]\uff09]?"
_JOINED = r"\s*(?:,? (?:and|or) |[,/&\u3001])\s*"
_LETTERS = re.compile(rf"{_LETTER}(?:{_JOINED}{_LETTER}(?! (?!(?:are|is|and|or)\b)[a-z]))*")
_NEXT_WORD = re.compile(r" +(?!(?:is|because|since|as|which|seems)\b)\w")
_BRACKETED = re.compile(r"\(([A-Za-z])\)|\b(?i:option|choice) ([A-Z])\b")
_DENIED = re.compile(r"(?:\bnot|n't|\bthan)(?: be)?(?: an?| the)? $", re.IGNORECASE)
_CLOSING = re.compile(r"(?:\b(?i:is|be|so|think|answer|clearly) |'s |\w\w[.,:] |[\n#-] ?)([A-Z])[.!]?$")
# A model that is stuck repeats itself up to the length limit, and the other ranks wait while that is read.
_STATEMENTS, _LONGEST_CHOICE, _LONGEST_DENIAL = 20, 2000, 16


def multiple_choice(answer: str, reference: str, question: str = "") -> float | None:
    """None for a reference that chooses no option."""
    options = options_in(question)
    return float(chosen(answer, options) == right) if (right := chosen(reference, options)) else None


def options_in(question: str) -> Options:
    """The last list that goes A, B and so on, whether on lines of their own or on one."""
    lists: list[list[re.Match[str]]] = []
    starting = [each for each in _LABEL.finditer(question) if not question[: each.start()].rpartition("\n")[2].strip()]
    for labels in (list(_LABEL.finditer(question)), starting):  # lines win, since an option may hold "Vitamin B. "
        run: list[re.Match[str]] = []
        for label in labels:
            if (letter := label[1].upper()) == "A":
                lists.append(run := [label])
            elif run and letter == ascii_uppercase[len(run) % 26]:
                run.append(label)
    labels = next((each for each in reversed(lists) if len(each) > 1), [])
    ends = [*(each.start() for each in labels[1:]), len(question)]
    return {
        label[1].upper(): _plain(question[label.end() : end].strip().partition("\n")[0])
        for label, end in zip(labels, ends, strict=False)
    }


def chosen(answer: str, options: Options) -> frozenset[str]:
    """The letters, which are several if it names several, and none if it can't be told."""
    text = _MARKUP.sub("", answer).strip()
    for statement in reversed(list(_STATEMENT.finditer(text))[-_STATEMENTS:]):
        if letters := _at_start(text[statement.end() :][:_LONGEST_CHOICE], options):
            return letters
    if len(options_in(text)) > 1 and text.count("\n"):  # it repeats the list
        return frozenset()
    closing = frozenset(_CLOSING.findall(text)) & set(options or ascii_uppercase)  # as in "I think it is B."
    return _at_start(text, options) or closing or _mentioned(text, options)


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub("", text).casefold().split()).rstrip(".,;!\u3002")


def _at_start(text: str, options: Options) -> frozenset[str]:
    opening = _OPENING.match(text)
    line = re.split(r"\n|</answer>", text[opening.end() if opening else 0 :])[0].rstrip("}\"' ")
    allowed, found = frozenset(options or ascii_uppercase), _LETTERS.match(line)
    letters = frozenset(re.findall(r"(?<![A-Z])[A-Z](?![A-Z])", found[0].upper()) if found else ())
    letters = letters if letters <= allowed else frozenset()
    rest = line[found.end() :] if found else line
    if letters and not _plain(rest):
        return letters
    if spelt := [letter for letter, option in options.items() if option and option == _plain(line)]:
        return frozenset(spelt[:1])  # such as "B cells" or "E. coli"
    if options and re.fullmatch(r"[A-Z]{2,}\.?", line) and (joined := frozenset(line.rstrip("."))) <= allowed:
        return joined
    if found and found[0][-1].isalpha() and len(letters) == 1 and _NEXT_WORD.match(rest):
        # "A cat" and "I think" are words, and so is "B cells" where that is an option.
        begins_option = any(len(each) > 1 and _plain(line).startswith(each) for each in options.values())
        is_word = found[0] in "AI" or found[0].islower() or begins_option or not options
        if is_word and _plain(rest) != options.get(found[0].upper()):
            return frozenset()
    return letters


def _affirmed(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The matches that follow no "not"."""
    found = pattern.finditer(text)
    return [each for each in found if not _DENIED.search(text, max(each.start() - _LONGEST_DENIAL, 0), each.start())]


def _mentioned(text: str, options: Options) -> frozenset[str]:
    """The one option that it names anywhere, by its letter or else by its text."""
    letters = {(each[1] or each[2]).upper() for each in _affirmed(_BRACKETED, text)} & set(options or ascii_uppercase)
    if not letters:
        left = _plain(text)
        for letter, option in sorted(options.items(), key=lambda each: -len(each[1])):  # "New York" before "York"
            pattern = re.compile(rf"(?<![a-z0-9])(?<![0-9][.,]){re.escape(option)}(?![a-z0-9]|[.,][0-9])")
            if len(option) > 1 or option.isdigit():
                letters |= {letter} if _affirmed(pattern, left) else set()
                left = pattern.sub("|", left)
    return frozenset(letters if len(letters) == 1 else ())
