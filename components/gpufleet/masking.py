"""Keeps the secret values that this process knows of, and masks them in text."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from os.path import commonprefix
from typing import Any

MASK = "[secret]"
SECRETS_INPUT = "__secrets"
"""The input in which a component tells each of its resources which values are secret."""

# A shorter secret, such as 5, appears in any text by chance, so it is masked only where a setting is quoted.
_MIN_LENGTH = 4
_AS_A_SETTING = r"(?:(?<==)|(?<=environment to )|(?<=')(?={0}')){0}(?!\w)"
# Messages and evidence truncate long values, so a secret is also recognized by its first characters.
_PREFIX_LENGTH = 16
_QUOTED_LENGTH = 80

_known: set[str] = set()


def remember(secrets: Iterable[str]) -> None:
    _known.update(_forms(secrets))


def mask(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        if len(secret) < _MIN_LENGTH:
            text = re.sub(_AS_A_SETTING.format(re.escape(secret)), MASK, text)
            continue
        text = text.replace(secret, MASK)
        # A prefix of several words is no sign of the secret: all scripts and keys begin alike.
        if len(secret) > _PREFIX_LENGTH and len((start := secret[:_PREFIX_LENGTH]).split()) == 1:
            first, *rests = text.split(start)
            rests = [rest.removeprefix(commonprefix([rest, secret[_PREFIX_LENGTH:]])) for rest in rests]  # noqa: RUF071
            text = MASK.join([first, *rests])
    return text


def masked(data: Any) -> Any:
    """Masks the strings in JSON-like data. Keys are left as they are."""
    if isinstance(data, Mapping):
        return {key: masked(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [masked(item) for item in data]
    return mask(data) if isinstance(data, str) else data


def holds_any(data: Any, secrets: Collection[str]) -> bool:
    """Also looks inside strings that are JSON text."""
    forms = _forms(secrets)
    parts = set[str]()
    for form in forms:
        quoted = json.dumps(form, ensure_ascii=False)
        parts |= {form, quoted[1:-1]} if len(form) >= _MIN_LENGTH else {quoted}
    return bool(forms) and any(text in forms or any(part in text for part in parts) for text in texts_in(data))


def texts_in(data: Any) -> Iterator[str]:
    """Yields the strings in JSON-like data, keys included."""
    if isinstance(data, Mapping | list | tuple):
        for item in data.items() if isinstance(data, Mapping) else data:
            yield from texts_in(item)
    elif isinstance(data, str):
        yield data


def _forms(secrets: Iterable[str]) -> set[str]:
    """Returns each secret as given, as a spec normalizes it, and as an error quotes it."""
    normalized = {form for secret in secrets for form in (secret.strip(), secret.strip().lower()) if form}
    return normalized | {repr(form[:_QUOTED_LENGTH])[1:-1] for form in normalized if not form.startswith("-----")}
