"""Paths as users type them."""

import os
from pathlib import Path


def typed_path(text: str | Path) -> Path:
    """`~` is the home folder. Unlike with `Path.expanduser`, a name such as `~draft.png` stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
