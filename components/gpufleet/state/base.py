"""Helpers for the state models.

States are built with `model_construct`, whose keywords mypy checks.
"""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, WrapSerializer
from pydantic_core import from_json, to_json

OptionalId = Annotated[str | None, BeforeValidator(lambda text: text or None), PlainSerializer(lambda text: text or "")]
"""Stores None as "". Pulumi drops a null output, and every later preview would then treat it as unknown."""

AS_ONE_STRING = (
    BeforeValidator(lambda stored: from_json(stored) if isinstance(stored, str) else stored),
    WrapSerializer(lambda value, dump, info: to_json(dump(value)).decode() if info.round_trip else dump(value)),
)
"""Stores a large value as JSON text, since Pulumi's time goes by the number of values. Format 1 has it unpacked."""

UNKNOWN_FIELDS: Mapping[str, Any] = {}
"""Unpack it into `model_construct` to leave out required fields, such as those that a preview cannot know."""


def digest(*values: object) -> str:
    return hashlib.sha256(to_json(values)).hexdigest()[:16]


def approval_code(*values: object) -> str:
    """Returns a code that a user types to allow one change. The letter keeps YAML from reading it as a number."""
    return "c" + digest(*values)[:6]
