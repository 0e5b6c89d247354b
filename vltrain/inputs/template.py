"""A model's chat template: where it is kept, its date, and rendering in transformers' sandbox."""

import inspect
import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from vltrain.checkpoint.folder import Files, ModelFolder
from vltrain.errors import UserError

_JINJA_FILE = "chat_template.jinja"
_JSON_FILES = ("chat_template.json", "tokenizer_config.json")  # the latter may hold a text-only template
_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class ChatTemplate:
    def __init__(self, folder: ModelFolder, variables: Mapping[str, str], source: str | None = None) -> None:
        self._folder, self._variables = folder, variables
        self._published = find_template(folder)
        source = source or self._published
        if not source:
            raise UserError(f"{folder.name} has no chat template. Name a Jinja file under the recipe's chat_template.")
        self.source = pin_date(source, datetime.now())

    def render(self, messages: list[dict[str, Any]], generation_prompt: bool, more: Mapping[str, Any]) -> str:
        try:
            rendered, _ = render_jinja_template(
                [messages],
                chat_template=self.source,
                add_generation_prompt=generation_prompt,
                **self._variables,
                **more,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise UserError(f"the model's chat template rejects the conversation: {error}") from None
        return str(rendered[0])

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """A caller's own, which must not stand in for the conversation or the markers."""
        for name in variables.keys() & {
            *inspect.signature(render_jinja_template).parameters,
            "messages",
            *self._variables,
        }:
            raise UserError(f"chat_template_kwargs may not set '{name}'. Leave it out.")

    def export_files(self) -> Files:
        """Nothing if the template is the published one; otherwise every file that holds a copy."""
        if self.source == self._published:
            return {}
        contents = {name: self._folder.read_json(name) for name in _JSON_FILES}
        files: dict[str, Any] = {
            name: {**content, "chat_template": self.source}
            for name, content in contents.items()
            if "chat_template" in content
        }
        if not files or (self._folder.path / _JINJA_FILE).is_file():
            files[_JINJA_FILE] = self.source
        return files


def pin_date(source: str, now: datetime) -> str:
    """The date is written into the template itself, so that the export gives every tool the prompt of the run."""
    return _DATE_CALL.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), source)


def find_template(folder: ModelFolder) -> str | None:
    if (text := folder.read_text(_JINJA_FILE)) is not None:
        return text
    for name in _JSON_FILES:
        template = folder.read_json(name).get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        if template:
            return str(template)
    return None
