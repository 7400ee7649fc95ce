"""Finds the final answer in a completion, apart from the reasoning that led to it."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import regex

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.hedges import CLAUSE_END, REASON, hedges_what_follows, is_hedged, retracts
from swift_omni_grpo.rewards.pleasantries import without_pleasantries

Reading = TypeVar("Reading", bound=Hashable)

# These two keep the cost of a runaway completion small. No pattern here or in a scorer may be quadratic.
LONGEST_ANSWER = 8000
_MOST_BLOCKS = 4


_TAGS = "answer", "think|thinking", "context|reason|reasoning"
_ANSWER_TAG, _THINK_TAG, _NOTES_TAG = (re.compile(rf"<([/\uff0f]?)(?:{names})[>\uff1e]", re.I) for names in _TAGS)
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_FRACTION_SIGN = re.compile("[¼-¾⅐-⅞]")
_ASCII_FORMS = str.maketrans("\u2212\u2044\u2019\u301c", "-/'~")
_MINUS = re.compile(r"[\u2212\u2796\u02d7] ?(?=\.?\d)")
_LONG_DASH = re.compile(r"(?<=[^\W\d])[\u2014\u2015]+|[\u2014\u2015](?![\d.])")  # a pause, and no sign
_DASH = regex.compile(r"[\p{Dash}\u2796\u02d7\u2043\u2052]")
_TIMES = re.compile(r"(?<=\d) ?\* ?(?=\d)")
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s?\{|\\[{}]|[{}]")
_DECORATION = re.compile(r"\\(?:boxed|text(?:bf|it)?|math(?:rm|bf)|[()\[\]])|[*_`${}\"“”]")

_VERB = r"\s{0,3}(?:is\b|are\b|(?:would|should|must) be\b|(?:应该|应当|应|就)?[是为]|[:】\]])(?:\s{0,3}:)?"
_CUE = rf"(?:(?<!this )(?<!that )\banswers?\b|答案)[*_]{{0,2}}{_VERB}"
# A result ends with its sentence or at its reason; not at "Mr.", nor at a label that its text or another label follows.
_CUED = re.compile(
    rf"(?i:{_CUE}(?:[\s*]*(?:(?:so|the|my|final|correct) ){{0,3}}{_CUE})?)[*_:\s]*(?P<result>.*?)"
    r"(?=$|\n(?![-*( ]{0,3}[A-J][.)])|。|,? (?:because|since) |,因为|!(?:\s|$)|(?<!\b[MD]r)(?<!\b[Mr]s)"
    r"(?:(?<![^A-Za-z][A-J])|(?<=\d .)|(?=\.\s+[A-Z])(?!\.[^.]{0,60}\b[A-J](?:[.)]|$)))\.(?:\s|$))",
    re.S,
)
NO_ANSWER = float("0")  # a 0 that `is` tells from a wrong answer's


def _outside(text: str, tag: re.Pattern[str]) -> list[str]:
    """Return the stretches of `text` outside the blocks of `tag`, or [] if a block never ends."""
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
    """Return each distinct `<answer>` block outside the reasoning, or else the text after the reasoning.

    The list is empty if the reasoning never ends, or if there are more than `_MOST_BLOCKS` blocks.
    """
    spoken = _outside(text.replace("\uff1c", "<"), _THINK_TAG)
    pieces = _ANSWER_TAG.split("\n".join(spoken))
    blocks = [body for closes, body in zip(pieces[1::2], pieces[2::2], strict=True) if not closes]
    if spoken and not blocks:
        blocks = _outside(_ANSWER_TAG.sub("", spoken[-1]), _NOTES_TAG)[-1:]
    different = list(dict.fromkeys(block.strip() for block in blocks))
    return different if len(different) <= _MOST_BLOCKS else []


def fold(text: str) -> str:
    """Return `text` with full-width and other variant characters in their plain forms."""
    text = _FRACTION_SIGN.sub(r" \g<0>", _SUPERSCRIPT.sub(r"^{\g<0>}", text))  # or 10² would become 102
    # In slices, since Python's normalisation is quadratic in a run of combining marks.
    slices = (unicodedata.normalize("NFKC", text[at : at + 500]) for at in range(0, len(text), 500))
    return "".join(slices).translate(_ASCII_FORMS)


def fold_signs(text: str) -> str:
    """Return `fold(text)`, with every kind of dash and minus sign as a hyphen."""
    return _DASH.sub("-", _LONG_DASH.sub(" - ", fold(_MINUS.sub("-", text))))


def final_answers(text: str) -> list[str]:
    """Return the folded `answer_blocks`, for rewards that expect a short answer. A very long one keeps only its end."""
    return [fold_signs(block[-LONGEST_ANSWER:])[-LONGEST_ANSWER:].strip() for block in answer_blocks(text)]


def agreed(readings: Iterable[Reading]) -> Reading | None:
    """Return the value that all readings share, or None. Repeating an answer is harmless, but giving two gives none."""
    different = set(readings)
    return different.pop() if len(different) == 1 else None


def _boxes(answer: str) -> Iterator[tuple[int, str, int]]:
    """Yield the start, the content and the end of each `\\boxed{}`."""
    depth, opening = 0, (0, 0)
    for match in _BOX_OR_BRACE.finditer(answer):
        token = match.group()
        if not depth and len(token) > 2:
            depth, opening = 1, match.span()
        elif depth and token not in (r"\{", r"\}"):
            depth += -1 if token == "}" else 1
            if not depth:
                yield opening[0], answer[opening[1] : match.start()].strip(), match.end()


def boxes(answer: str) -> list[str]:
    """Return the distinct contents of the answer's `\\boxed{}` commands."""
    return list(dict.fromkeys(content for _, content, _ in _boxes(answer)))


def after_boxes(answer: str) -> list[str]:
    """Return the rest of the clause after each `\\boxed{}`."""
    return [re.split(r"[.。\n]|(?<!\\)[,;]", answer[end : end + 80])[0] for _, _, end in _boxes(answer)]


def statements(answer: str) -> list[str]:
    """Return the parts that a box or "the answer is" marks, or else the whole answer.

    The result is [""] if the text around the marks hedges or retracts them.
    """
    answer = without_pleasantries(answer)
    marks = list(_boxes(answer))
    cues = _CUED.finditer(answer, marks[-1][2] if marks else 0)
    marks += [(cue.start(), cue["result"].strip(), cue.end()) for cue in cues if cue["result"]]
    if not marks:
        return [answer]
    leads = zip([0, *(end for _, _, end in marks)], marks, strict=False)
    # A box ends a sentence of working, which may deny other things.
    if any(hedges_what_follows(answer[since:at], 20 if answer[at] == "\\" else 200) for since, (at, _, _) in leads):
        return [""]
    rest = REASON.sub("", answer[marks[-1][2] :])
    if is_hedged(CLAUSE_END.split(rest, maxsplit=1)[0]) or retracts(rest, undecorated(marks[-1][1])):
        return [""]
    return list(dict.fromkeys(result for _, result, _ in marks))


def undecorated(text: str) -> str:
    """Return `text` without Markdown, quotation marks and LaTeX's wrappers."""
    return _DECORATION.sub("", _TIMES.sub("\u00d7", text)).strip()


def listed(solution: object) -> list[object]:
    """Return the items of a solution that is a list, or else the solution as the only item."""
    return list(solution) if isinstance(solution, list | tuple) else [solution]


def references(name: str, solution: object, read: Callable[[str], Reading | None], example: str) -> list[Reading]:
    """Return the solution, or each of a list of solutions, as parsed by `read`. An unreadable one raises DataError."""

    def gold(item: object) -> Reading:
        # NaN is how pandas spells an empty cell. A worked solution's box stands, whatever its text hedges.
        if item is not None and item == item:
            for text in (str(item), " ".join(rf"\boxed{{{content}}}" for content in boxes(str(item)))):
                if (reading := read(text)) is not None and reading not in ("", (), frozenset()):
                    return reading
        raise unusable(name, solution, example)

    return [gold(item) for item in listed(solution) or [None]]


def unusable(name: str, solution: object, example: str) -> DataError:
    """Return the error for a solution that the reward `name` cannot read."""
    return DataError(f"{name} cannot score against the solution {solution!r:.200}. Give each row one, like {example}.")
