"""Makes values safe to export: one lone surrogate or one huge string would lose a whole batch."""

import math
from collections.abc import Mapping
from typing import Any

from otel_torch._schema import names
from otel_torch._schema.declare import LONG_TEXT_LIMIT, TEXT_LIMIT

MAX_TEXT = TEXT_LIMIT
MAX_NAME = 200
MAX_STACK = LONG_TEXT_LIMIT
MAX_TEXT_ITEMS = 32
MAX_NUMBER_ITEMS = 1024

Attributes = dict[str, Any]


def clean(text: object, limit: int = MAX_TEXT) -> str:
    """Return `text` as valid Unicode of at most `limit` characters."""
    value = str(text)
    if len(value) > limit or not value.isascii():
        value = value[: limit + 1].encode("utf-8", "backslashreplace").decode()
        if len(value) > limit:
            value = value[: limit - 1] + "…"
    return value


def clean_attributes(attributes: Mapping[str, Any]) -> Attributes:
    """Cap strings and lists, and leave out what is None or not a finite number."""
    cleaned: Attributes = {}
    for key, value in attributes.items():
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            continue
        if isinstance(value, str):
            declared = names.ATTRIBUTES.get(key)
            value = clean(value, declared.limit if declared else MAX_TEXT)
        elif isinstance(value, (list, tuple)):
            is_text = bool(value) and isinstance(value[0], str)
            value = [clean(item) for item in value[:MAX_TEXT_ITEMS]] if is_text else value[:MAX_NUMBER_ITEMS]
        cleaned[key] = value
    return cleaned


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error_message(error, 300)}"


def error_message(error: BaseException, limit: int = MAX_TEXT) -> str:
    try:
        return clean(error, limit)
    except Exception:
        return "(its __str__ raised)"
