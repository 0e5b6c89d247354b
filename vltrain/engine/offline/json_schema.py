"""A JSON schema that a user gives as a file or as a pydantic class."""

import json
from pathlib import Path
from typing import Any, TypeGuard

from pydantic import BaseModel

from vltrain.checkpoint.hub import reading
from vltrain.engine.frontend.sampling_params import Schema
from vltrain.errors import UserError
from vltrain.platform.paths import typed_path

_KEYWORDS = ("type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def read_schema(path: str | Path) -> Schema:
    """Bare, or wrapped as in a request to OpenAI's API."""
    with reading(file := typed_path(path)):
        content = file.read_bytes()
    try:
        schema = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Name a file that holds a JSON schema.") from None
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    # As a schema, an example of an answer would allow anything.
    has_keyword = isinstance(schema, dict) and any(key in schema for key in _KEYWORDS)
    if not has_keyword or (isinstance(kind := schema.get("type"), str) and kind not in _TYPES):
        raise UserError(
            f'{path} is no JSON schema. Write one such as {{"type": "object", "properties": {{"total": {{"type": '
            '"string"}}}.'
        )
    found: Schema = schema
    return found


def is_pydantic(value: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(value, type) and issubclass(value, BaseModel)


def schema_of(kind: type[BaseModel]) -> Schema:
    """Unless the class takes other keys, the model may write none, as with OpenAI's client."""
    schema = kind.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def held_to(schema: Schema | None) -> dict[str, Any]:
    """The sampling field for it."""
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}} if schema else {}
