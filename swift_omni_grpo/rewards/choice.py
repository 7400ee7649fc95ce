"""`omni_choice` and `omni_multi_choice`: score the choice of one of a question's options, or of a set of them."""

import re

from swift_omni_grpo.rewards.answers import NO_ANSWER, agreed, final_answers, listed, references, statements
from swift_omni_grpo.rewards.hedges import CLAUSE_END, OR, is_hedged
from swift_omni_grpo.rewards.labels import read_label
from swift_omni_grpo.rewards.options import Messages, Options, read_options
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.rewards.spelling import MASKS, tokens

# A letter is an option only by what follows it: "A dog", "I think" and "C major" open with words.
_LETTER = re.compile(
    r"(?P<frame>(?:^|[:(\[【「/&、=>→#)和是为选]|选项|选择|'s|(?i:\b(?:is|be|and|not|option|choice|choose|select|pick)))"
    r"[\s'-]*)?(?<![A-Za-zÀ-ɏ0-9])(?<![a-z][.'-])(?P<letter>[A-Za-z])(?!\.[a-z]\.)"
    rf"(?='?(?:[.!):\]】」/&、选是和与正对错不]|\s*$|(?<![AaI])\s*[{MASKS}]|\s+(?:[(-]|[B-HJ]\b|and\b"
    r"|is(?:n't| (?:the )?(?:correct|right|best|answer|wrong|incorrect|not)))))"
)
_RUN = re.compile(r"(?<![A-Za-z0-9])[A-J]{2,10}(?![A-Za-z0-9])")
_LETTERED = re.compile(r"\W*(?:[A-J]+|[A-Za-z])(?:$|[^\w -]|和| (?:and|[A-Z])\b)")
_SEPARATOR = re.compile(r"[,;、&\n]|(?<!\d)/|/(?!\d)|\band\b", re.I)


def _named(options: Options, clause: str) -> set[str]:
    """Return the options that a clause names, by letter or by text.

    A letter that is not framed as a choice, as in "vitamin C", adds "?", so that it is never the one answer.
    """
    letters = [match for match in _LETTER.finditer(clause) if match["frame"] is not None or match[2].isupper()]
    loose = {"?" for match in letters if match["frame"] is None}
    return {options.same_as(match[2].upper()) for match in letters} | loose | options.named_in(clause)


@reward
def omni_choice(completion: str, solution: object, options: object = None, messages: Messages = None) -> float:
    """Return 1 if the completion commits to the solution's option (or to its text, if it is no option), else 0."""
    known = read_options(options, messages)

    def read_gold(text: str) -> object:
        label = re.match(r"\(?([A-J])[.)] ", "".join(final_answers(text)))  # whatever its text says
        return known.only(text, _named) or (label[1] if label and not known.texts else read_label(text))

    golds = references("omni_choice", solution, read_gold, "'B'")
    chosen = known.only(completion, _named)
    label = read_label(completion) if any(isinstance(gold, tuple) for gold in golds) else None
    return float(chosen in golds or label in golds) if chosen or label else NO_ANSWER


def _all_chosen(statement: str, options: Options) -> set[str]:
    """Return all the options that a statement lists, or none if it hedges."""
    text = _RUN.sub(lambda run: ",".join(run.group()), statement)
    if all(len(word) == 1 for word in tokens(text)):
        text = re.sub(r"(?<=[A-Za-z])\s+", ",", text)
    text = re.sub(r",\s*not [^,]*$", "", text)  # any other denial may reach over the commas
    named = [_named(options, clause) for clause in CLAUSE_END.split(text)]
    return set() if is_hedged(text) else set().union(*named) - {"?"}


def _items(statement: str) -> set[str]:
    """Return all the labels that a statement lists, or none if it hedges."""
    if re.search(rf"{OR}|maybe|perhaps|possibly|\?", statement, re.I):  # not every hedge: "doubt" is a label
        return set()
    return {" ".join(tokens(item)) for item in _SEPARATOR.split(statement)} - {""}


@reward
def omni_multi_choice(completion: str, solution: object, options: object = None, messages: Messages = None) -> float:
    """Return the F1 between the completion's and the solution's sets of options, or of labels if it names no option."""
    known = read_options(options, messages)

    def read(text: str, lettered: bool) -> frozenset[str] | None:
        answers = [re.sub(r"\}\W{0,6}(?:and|和)?\W{0,4}\\boxed\{", ", ", answer) for answer in final_answers(text)]
        stated = [part for answer in answers for part in (known if lettered else Options({})).statements(answer)]
        return agreed(frozenset(_all_chosen(part, known) if lettered else _items(part)) for part in stated)

    items = [str(item) for item in listed(solution)]
    # Without options, "vitamin C" is a label: a lettered solution opens with its letters.
    opens_lettered = all(_LETTERED.match(" ".join(statements("".join(final_answers(item))))) for item in items)
    lettered = bool(known.texts or opens_lettered) and all(read(item, True) for item in items)
    gold = frozenset().union(*references("omni_multi_choice", solution, lambda text: read(text, lettered), "'A,C'"))
    chosen = read(completion, lettered)
    return 2 * len(chosen & gold) / (len(chosen) + len(gold)) if chosen else NO_ANSWER
