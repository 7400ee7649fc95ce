"""Finds the final answer in a completion, apart from the reasoning that led to it."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from swift_omni_grpo.errors import DataError

Reading = TypeVar("Reading", bound=Hashable)

# These two keep the cost of a runaway completion small. No pattern here or in a scorer may be quadratic.
LONGEST_ANSWER = 8000
_MOST_BLOCKS = 4


def _tag(names: str) -> re.Pattern[str]:
    return re.compile(rf"<([/\uff0f]?)(?:{names})[>\uff1e]", re.I)


_ANSWER_TAG, _THINK_TAG, _NOTES_TAG = _tag("answer"), _tag("think|thinking"), _tag("context|reason|reasoning")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_FRACTION_SIGN = re.compile("[¼-¾⅐-⅞]")
_ASCII_FORMS = str.maketrans("\u2212\u2044\u2019\u301c", "-/'~")
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s?\{|\\[{}]|[{}]")
_DECORATION = re.compile(r"\\(?:boxed|text(?:bf|it)?|math(?:rm|bf)|[()\[\]])|[*_`${}\"“”]")

VERB = r"(?:\s{0,3}(?:is\b|are\b|(?:would|should|must) be\b|(?:应该|应当|应|就)?[是为]))?(?:\s{0,3}:)?"
OR = r"(?<![a-z])(?:or|maybe|perhaps|possibly)(?![a-z])|或者|或|还是"
_CUE = re.compile(rf"(?:\banswers?\b|答案)[*_]{{0,2}}(?=\s{{0,3}}(?:[:是为应就]|is\b|are\b|\w+ be\b)){VERB}", re.I)
# A result ends with its sentence, or where its reason starts. An option's label ("A.") ends no sentence, and nor does a
# stop that "or" follows.
_SENTENCE_END = re.compile(
    rf"(?:\n(?![-*( ]{{0,3}}[A-J][.)])|。|(?:(?<!\b[A-J])|(?<=\d .))[.!](?=\s|$))(?![\s(]{{0,3}}(?i:{OR}))"
    r"|,? (?:because|since) |,因为"
)
_NOT = re.compile(
    r"(?:(?:\bnot|n't|\bno|\bneither|\bnor|\bexcept|\bunlike|rather than|instead of)(?: (?:be|an?|the|option))?"
    r"|不是|不选|并非|而非|排除|没有|不)[\s(\[【]{0,3}$",
    re.I,
)


def _outside(text: str, tag: re.Pattern[str]) -> list[str]:
    """The stretches of `text` outside the blocks of `tag`. None if a block never ends."""
    first, *pieces = tag.split(text)
    kept, inside = [first], False
    for closes, following in zip(pieces[::2], pieces[1::2], strict=True):
        if closes and not inside:
            kept.clear()  # the template opened this block
        inside = not closes
        if closes:
            kept.append(following)
    return [] if inside else kept


def answer_blocks(text: str) -> list[str]:
    """Each different `<answer>` block outside the reasoning, or else the text after it. Empty while still reasoning."""
    spoken = _outside(text.replace("\uff1c", "<"), _THINK_TAG)
    pieces = _ANSWER_TAG.split("\n".join(spoken))
    blocks = [body for closes, body in zip(pieces[1::2], pieces[2::2], strict=True) if not closes]
    if spoken and not blocks:
        blocks = _outside(_ANSWER_TAG.sub("", spoken[-1]), _NOTES_TAG)[-1:]
    different = list(dict.fromkeys(block.strip() for block in blocks))
    return different if len(different) <= _MOST_BLOCKS else []


def fold(text: str) -> str:
    """Full-width and other variant forms as their plain ones."""
    text = _FRACTION_SIGN.sub(r" \g<0>", _SUPERSCRIPT.sub(r"^{\g<0>}", text))  # or 10² would become 102
    # In slices, since Python's normalisation is quadratic in a run of combining marks.
    slices = (unicodedata.normalize("NFKC", text[at : at + 500]) for at in range(0, len(text), 500))
    return "".join(slices).translate(_ASCII_FORMS)


def final_answers(text: str) -> list[str]:
    """`answer_blocks`, folded, for rewards that expect a short answer. Of a very long block, only its end."""
    return [fold(block[-LONGEST_ANSWER:])[-LONGEST_ANSWER:].strip() for block in answer_blocks(text)]


def agreed(readings: Iterable[Reading]) -> Reading | None:
    """What all the readings say. Saying it twice changes nothing, and saying two things is saying none."""
    different = set(readings)
    return different.pop() if len(different) == 1 else None


def boxes(answer: str) -> list[str]:
    """What each `\\boxed{}` holds."""
    found, depth, start = [], 0, 0
    for match in _BOX_OR_BRACE.finditer(answer):
        token = match.group()
        if not depth and len(token) > 2:
            depth, start = 1, match.end()
        elif depth and token not in (r"\{", r"\}"):
            depth += -1 if token == "}" else 1
            if not depth:
                found.append(answer[start : match.start()].strip())
    return list(dict.fromkeys(found))


def statements(answer: str) -> list[str]:
    """The parts that are marked as the result, by a box or by "the answer is". Without a mark, the whole."""
    if boxed := boxes(answer):
        return boxed
    cued = [_SENTENCE_END.split(rest.lstrip("*_: \n"), maxsplit=1)[0].strip() for rest in _CUE.split(answer)[1:]]
    return list(dict.fromkeys(filter(None, cued))) or [answer]


def undecorated(text: str) -> str:
    """Without Markdown, quotation marks and LaTeX's wrappers."""
    return _DECORATION.sub("", text).strip()


def is_denied(text: str, start: int) -> bool:
    """Whether "not", or the like, comes just before `start`."""
    return bool(_NOT.search(text, max(start - 24, 0), start))


def is_hedged(text: str) -> bool:
    return bool(re.search(OR, text, re.I))


def listed(solution: object) -> list[object]:
    return list(solution) if isinstance(solution, list | tuple) else [solution]


def references(name: str, solution: object, read: Callable[[str], Reading | None], example: str) -> list[Reading]:
    """The solution, or each of a list of them, as `read` understands it."""
    # NaN is how a table that passed through pandas spells an empty cell.
    readings = [None if item is None or item != item else read(str(item)) for item in listed(solution)]
    usable = [reading for reading in readings if reading is not None and reading not in ("", (), frozenset())]
    if not usable or len(usable) < len(readings):
        raise unusable(name, solution, example)
    return usable


def unusable(name: str, solution: object, example: str) -> DataError:
    return DataError(
        f"{name} cannot score against the solution {solution!r:.200}. Give each row one, such as {example}."
    )
