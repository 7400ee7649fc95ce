"""A row's question and its options, and which of them an answer names by their text."""

import functools
import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from swift_omni_grpo.rewards.answers import fold, is_denied, undecorated
from swift_omni_grpo.rewards.words import LETTER, UNSPACED, words

Options = Mapping[str, str]
MASK = "\ufffc"  # stands where an option's text stood

_LABEL = re.compile(rf"(?:(?<![^\s,;:?>。{UNSPACED}])|(?=[(\[【]))[(\[【]?([A-Z])[.):\]】、]")
_SENTENCE_END = re.compile(r"[.?!]\s|。")


def question(messages: Any) -> str:
    """The text of the user's last turn. In training the completion follows it, and must not pass for the prompt."""
    turns = [turn.get("content") for turn in messages or () if isinstance(turn, Mapping) and turn.get("role") == "user"]
    content = turns[-1] if turns else None
    if isinstance(content, list):
        return "\n".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content or ""


def read_options(options: object, messages: object = None) -> Options:
    """Each option's text by its letter: from the column if the row has one, or else from the prompt."""
    if isinstance(options, Mapping) and options:
        return {str(key).upper(): fold(str(text)) for key, text in options.items() if text is not None}
    if isinstance(options, list | tuple) and options:
        texts = [fold(str(text)).strip() for text in options]
        labels = [_LABEL.match(text) for text in texts]
        if all(labels):
            return {label.group(1): label.string[label.end() :].strip() for label in labels if label}
        return dict(zip(ascii_uppercase, texts, strict=False))
    return _lettered(options if isinstance(options, str) and options else question(messages))


@functools.lru_cache(maxsize=64)
def _lettered(prompt: str) -> Options:
    """The last run of labels that goes A, B and so on."""
    prompt = fold(prompt)
    runs: list[list[re.Match[str]]] = [[]]
    for label in _LABEL.finditer(prompt):
        if label.group(1) == "A":
            runs.append([label])
        elif ord(label.group(1)) - ord("A") == len(runs[-1]):
            runs[-1].append(label)
    run = next((run for run in reversed(runs) if len(run) > 1), None)
    if run is None:
        return {}
    ends = [label.start() for label in run[1:]] + [len(prompt)]
    texts = [prompt[label.end() : end].strip().partition("\n")[0] for label, end in zip(run, ends, strict=True)]
    if "\n" not in prompt[run[0].start() : run[-1].start()]:
        texts[-1] = _SENTENCE_END.split(texts[-1])[0]  # an instruction may follow on the same line
    return {label.group(1): text.strip(" ,;") for label, text in zip(run, texts, strict=True)}


def spelling(text: str, options: Options) -> set[str]:
    """The options whose text is all that `text` says."""
    said = words(undecorated(text))
    return {key for key, option in options.items() if said and words(undecorated(option)) == said}


def mentions(text: str, options: Options) -> tuple[set[str], str]:
    """The options whose text undecorated `text` holds and does not deny, and `text` with those stretches masked."""
    named = set()
    # The longest first, so that "electric guitar" does not name "guitar" too.
    for key, option in sorted(options.items(), key=lambda item: -len(item[1])):
        parts = words(undecorated(option))
        if not parts or re.fullmatch("[a-z]", "".join(parts)):  # a lone letter is a label
            continue
        spelt = r"[\s,.'/:;、-]{0,3}".join("'?".join(map(re.escape, part)) for part in parts)
        before = "" if re.match(f"[{UNSPACED}]", parts[0]) else rf"(?<!{LETTER})(?<!\d\.)"
        after = "" if re.match(f"[{UNSPACED}]", parts[-1]) else rf"(?!{LETTER}|\.\d)"
        pattern = re.compile(before + spelt + after, re.I)
        if any(not is_denied(text, match.start()) for match in pattern.finditer(text)):
            named.add(key)
        text = pattern.sub(MASK, text)
    return named, text
