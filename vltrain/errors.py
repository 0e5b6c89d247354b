"""How a user's mistake is raised and shown."""

import difflib
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A fault in the user's recipe, data, model or request. The message names the cause and the cure."""

    code: str | None = None  # OpenAI's, where it has one

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class UnknownModel(UserError):
    code = "model_not_found"


class TooLong(UserError):
    code = "context_length_exceeded"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them when none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word[:200], choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


@contextmanager
def located(where: str) -> Iterator[None]:
    """Prefix any user error raised inside with the place that it comes from."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{where}: {error}", error.field) from None


@contextmanager
def command_line(verbose: bool = True) -> Iterator[None]:
    """Log to stderr, and turn a user error into one message and exit status 2."""
    logger = logging.getLogger("vltrain")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO if verbose else logging.ERROR)
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
