"""Finds API keys, tokens and passwords, masks them in text, and leaves them out of what is stored."""

import base64
import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
_NAME = re.compile(
    r"(?i:(.*[_-])?(api[_-]?key|secret|passw(or)?d|authorization|webhook[_-]url"
    r"|(api|access|auth|hf|hub|swanlab)[_-]token))"
    r"|(\w*_)?(KEY|(?<![BE]OS_)(?<!PAD_)TOKEN)"  # only of a variable: in a flag, these words mean a column or a token
)
_LOGIN = re.compile(r"(?<=://)([^\s/:\[]*:(?!\d+/)[^\s'\"]*|[^\s/'\"]+)@")
_QUERY = re.compile(r"[?&][\w-]*(?:key|token|secret|passw(?:or)?d|sig|signature|code|auth)=([^\s&#'\"]+)", re.I)
_PAIR = re.compile(r"""(--)?([\w-]+)(?=(?:["']?\s*[:=]|(?(1)\s|(?!)))[ \t]*("(?:[^"\\]|\\.)*"|'[^']*'|[^\s,}]+))""")
_HOLDS_PAIRS = ("kwargs", "flags", "body")  # names whose text is JSON or a command line
_SETS_VARIABLES = ("ENV", "model_kwargs", "model-kwargs")
_SHORTEST, _UNMISTAKABLE = 4, 8
_remembered: set[str] = set()


def secrets_in(values: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    """Yield each secret in a recipe, in arguments or in variables, after the name of the entry that holds it."""
    for name, value in values.items():
        if (entries := _entries(name, value)) is not None:
            inner = {str(k).upper(): v for k, v in entries.items()} if name in _SETS_VARIABLES else entries
            yield from secrets_in(inner) if name != "columns" else ()
            continue
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, str | int) and str(item).lower() not in ("", "0", "1", "true", "false", "none"):
                yield from ((str(name), secret) for secret in _of_entry(str(name), str(item)))


def secrets_in_text(text: str) -> Iterator[str]:
    """Yield the secrets in a command line, JSON or YAML, which need not be well formed."""
    for _, name, value in _PAIR.findall(text):
        if _NAME.fullmatch(name):
            yield value.strip("'\"")
    yield from _of_urls(text)


def without_secrets(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the entries that hold no secret. None is masked, since a mask could be read back as the key."""
    kept = {}
    for name, value in values.items():
        if not any(secrets_in({name: value})):
            kept[name] = value
        elif entries := _entries(name, value):
            kept[name] = {k: v for k, v in entries.items() if not any(secrets_in({name: {k: v}}))}
    return kept


def remember(values: Mapping[Any, Any]) -> None:
    """Have `redact` mask these values' secrets too. It knows those of the environment and the command line."""
    _remembered.update(secret for _, secret in secrets_in(values))


def redact(text: str) -> str:
    """Mask every known secret, also where it has been escaped or encoded."""
    variables = {name: value for name, value in os.environ.items() if _is_ours(name) or len(value) >= _UNMISTAKABLE}
    known = {*_remembered, *(secret for _, secret in secrets_in(variables)), *secrets_in_text(shlex.join(sys.argv))}
    for form in sorted({form for secret in known for form in _forms(secret.strip())}, key=len, reverse=True):
        if len(form) >= _UNMISTAKABLE:
            text = text.replace(form, MASK)
        elif len(form) >= _SHORTEST:
            text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", MASK, text)
    return text


def _is_ours(name: str) -> bool:
    return name.upper().startswith("OMNI_GRPO_")


def _entries(name: object, value: object) -> Mapping[Any, Any] | None:
    """Return a mapping's entries, also if it is written as JSON."""
    if isinstance(value, str) and value.startswith("{") and str(name).lower().endswith(_HOLDS_PAIRS):
        with contextlib.suppress(ValueError):  # then it is searched as text
            return json.loads(value)
    return value if isinstance(value, Mapping) else None


def _of_entry(name: str, value: str) -> Iterator[str]:
    if _NAME.fullmatch(name):
        yield value
    elif name.lower().endswith(_HOLDS_PAIRS):
        yield from secrets_in_text(value)
    elif re.fullmatch(r"\s*\w+://\S+\s*", value):
        yield from _of_urls(value)


def _of_urls(text: str) -> Iterator[str]:
    for login in _LOGIN.findall(text):
        user, _, password = login.partition(":")
        yield password or user
        yield base64.b64encode(os.fsencode(unquote(f"{user}:{password}"))).decode()  # as HTTP sends it
    yield from _QUERY.findall(text)


def _forms(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    in_url = quote(os.fsencode(secret), safe="")
    return {secret, in_json, in_json.replace("/", r"\/"), repr(secret)[1:-1], in_url, unquote(secret)}
