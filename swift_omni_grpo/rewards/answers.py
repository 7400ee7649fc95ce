"""Finds the final answer in a completion, apart from the reasoning that led to it."""

import re
import unicodedata

_ANSWER_TAG = re.compile(r"(</?answer>)", re.IGNORECASE)
_THINK_TAG = re.compile(r"</?think>", re.IGNORECASE)


def final_answers(text: str) -> list[str]:
    """Each `<answer>` block after the reasoning, or all that text if there is none. Empty while still reasoning."""
    text = unicodedata.normalize("NFKC", text)
    # The template may have opened <think>, so a closing tag alone ends the reasoning too.
    if tags := list(_THINK_TAG.finditer(text)):
        if tags[-1].group().lower() == "<think>":
            return []
        text = text[tags[-1].end() :]
    pieces = _ANSWER_TAG.split(text)
    blocks = [body for tag, body in zip(pieces[1::2], pieces[2::2], strict=True) if tag.lower() == "<answer>"]
    return [block.strip() for block in blocks or [text]]
