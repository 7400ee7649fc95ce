"""Finds a row's options and the one that its answer names, and poses them as a multiple-choice task."""

import re
from string import ascii_letters, ascii_uppercase

from swift_omni_grpo.rewards.answers import fold_signs
from swift_omni_grpo.rewards.options import read_options
from swift_omni_grpo.tools.data.cells import literal
from swift_omni_grpo.tools.data.names import natural_key
from swift_omni_grpo.tools.data.roles import Roles, Values, cell
from swift_omni_grpo.tools.data.task import CHOICE, Media, Task, question_in

LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_POSITION = re.compile(r"(\d{1,2})(?:[.,]0+)?")
_LABELLED = re.compile(r"\(?([A-Z])(?:[.)、]|:\s)\s*(.+)", re.S)
_PLACES = {letter + stop: at % 26 for at, letter in enumerate(ascii_letters) for stop in ("", ".")}


def options_of(roles: Roles, values: Values) -> list[str]:
    """Return the options in a row's columns, or else those in its question's text."""
    columns = roles.columns.get("options")
    if not columns:
        return lettered(list(read_options(str(roles.get(values, "question") or "")).texts.values()))
    options = [cell(values, name) for name in columns] if len(columns) > 1 else literal(cell(values, columns[0])) or []
    if isinstance(options, dict):  # by letter, or as ARC has them
        options = options.get("text") or [options[key] for key in sorted(options, key=natural_key)]
    if not isinstance(options, list | tuple) or not {list, dict, bytes}.isdisjoint(map(type, options)):
        raise ValueError(f'its options are {options!r:.60}. Write a list, as ["cat", "dog"], or columns A, B and so on')
    texts = ["" if option is None else str(option).strip() for option in options]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def lettered(texts: list[str]) -> list[str]:
    """Return each text after its letter and a full stop."""
    if len(texts) > len(ascii_uppercase):
        raise ValueError(f"it has {len(texts)} options, more than there are letters")
    return [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False)]


def unlettered(options: list[str]) -> list[str]:
    """Return the options without their letters, if all have one: "A. A. Milne" is a name, and "A:min" a chord."""
    texts = []
    for at, option in enumerate(options):
        match = _LABELLED.fullmatch(option)
        if option and not (match and _PLACES[match[1]] == at):
            return options
        texts.append(match[2].strip() if match else "")
    return texts


def position(answer: str, options: list[str], way: str) -> int | None:
    """Return the position of the option that an answer names in the way of an `answer_*` role, or None."""
    if way == "answer_text":
        texts = unlettered(options)
        for spelt in (str, str.casefold):  # case may be all that tells two options apart
            for at, forms in enumerate(zip(options, texts, lettered(texts), strict=True)):
                if spelt(answer) in map(spelt, forms):
                    return at
        return None
    if not (match := (LETTER if way == "answer_letter" else _POSITION).fullmatch(answer)):
        return None
    at = _PLACES[match[1]] if way == "answer_letter" else int(match[1]) - (way == "answer_number")
    return at if 0 <= at < len(options) else None


def choice_task(question: str, options: list[str], answer: str, way: str, media: Media, inline: bool = False) -> Task:
    """Return the multiple-choice task. `inline` options stand in the question's text, and others are added to it.

    An option that is itself a letter, as a note's name is, moves to that letter: else "D" would name two.
    """
    if (right := position(answer, options, way)) is None:
        what = way.removeprefix("answer_") + " (from 0)" * (way == "answer_index")
        raise ValueError(f"the answer {answer!r:.60} is not the {what} of one of its {len(options)} options")
    texts = unlettered(options)
    order = [at for at, text in enumerate(texts) if text or inline]
    if right not in order:
        raise ValueError("its right option is empty")
    for text, at in sorted(((texts[at], at) for at in order if texts[at] in _PLACES), reverse=True):  # capitals last
        if (place := _PLACES[text]) < len(order):
            order[order.index(at)], order[place] = order[place], at
    moved = [texts[at] for at in order]
    shown = lettered(moved)
    if inline and moved != texts:
        question = _replaced(question, texts, moved)
    question = "\n".join([question_in(question), *(() if inline else shown)])
    return Task(question, ascii_uppercase[order.index(right)], CHOICE, media, options=shown)


def _replaced(question: str, old: list[str], new: list[str]) -> str:
    """Return a question with new texts in the places of its options' texts, which `read_options` has folded."""
    pattern = "".join(rf"(.*{ascii_uppercase[at]}\W[\s,;]*?){re.escape(text)}" for at, text in enumerate(old))
    find = re.compile(f"{pattern}(.*)", re.S).fullmatch
    if not (match := find(question) or find(fold_signs(question))):
        raise ValueError("an option in its question is a letter, and cannot be moved. Give the options in columns")
    return "".join(before + text for before, text in zip(match.groups(), [*new, ""], strict=True))
