"""Finds a row's options, and the one that its answer names."""

import re
from string import ascii_lowercase

from swift_omni_grpo.rewards.options import read_options
from swift_omni_grpo.tools.data.cells import literal
from swift_omni_grpo.tools.data.roles import Roles, Values, cell, natural
from swift_omni_grpo.tools.data.task import lettered

LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_POSITION = re.compile(r"(\d{1,2})(?:[.,]0+)?")


def options_of(roles: Roles, values: Values) -> list[str]:
    """Return the options in a row's columns, or else those in its question's text."""
    columns = roles.columns.get("options")
    if not columns:
        written = read_options(str(roles.get(values, "question") or "")).texts
        return [f"{letter}. {text.strip()}" for letter, text in written.items()]
    options = [cell(values, name) for name in columns] if len(columns) > 1 else literal(cell(values, columns[0])) or []
    if isinstance(options, dict):  # by letter, or as ARC has them
        options = options.get("text") or [options[key] for key in sorted(options, key=lambda key: natural(str(key)))]
    if not isinstance(options, list | tuple) or any(isinstance(option, list | dict | bytes) for option in options):
        raise ValueError(
            f'its options are {options!r:.60}. Write a list, as ["a bell", "a phone"], or columns A, B and so on'
        )
    texts = ["" if option is None else str(option).strip() for option in options]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def positions(answer: str, options: list[str]) -> dict[str, int]:
    """Return the position of the option that an answer names, for each way of naming one that fits."""
    found: dict[str, int] = {}
    shown, folded = lettered(options), answer.casefold()
    if matches := [at for at, option in enumerate(shown) if folded in (option.casefold(), option[3:].casefold())]:
        found["answer_text"] = min(matches, key=lambda at: answer not in (shown[at], shown[at][3:]))  # case may decide
    if letter := LETTER.fullmatch(answer):
        found["answer_letter"] = ascii_lowercase.index(letter[1].lower())
    if position := _POSITION.fullmatch(answer):
        found |= {"answer_index": int(position[1]), "answer_number": int(position[1]) - 1}
    return {way: at for way, at in found.items() if 0 <= at < len(options)}
