"""Decides which differences of spelling make another label or option, and which do not."""

import functools
import re
from collections.abc import Collection

import regex

from swift_omni_grpo.rewards.normalization import LETTER, UNSPACED

MASKS = "\ue000-\uf8ff"  # each option's text is replaced by one of these, so that its words are not read as prose

# Punctuation has a meaning as a sign ("-3", "O-") and between digits ("1/2", "1-2").
_TOKEN = regex.compile(
    rf"(?:(?<!\w)\.)?\d+(?:\.\d+)?|[{UNSPACED}]\p{{M}}*|(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}])+|[\p{{S}}#%‰]"
    r"|(?<![\w-])-(?=\.?\w)|(?<=\w)-(?![\w-])|(?<=\d ?)[-/:](?= ?\d)"
)
_SILENT = re.compile(r"['\ufe0f]|(?<=\d),(?=\d{3}(?!\d))")
_NOT_A_LETTER = regex.compile(r"[^\p{L}\p{M}\p{N}]")
_GAP = rf"[^\w{MASKS}<>=+#%~^≤≥±\u00d7÷]"
_BEFORE_NUMBER = r"(?<!\d[.,:/])(?<![-<≤≥±√^])(?<![<≤≥±] )(?<!(?<![-=])>)(?<!(?<![-=])> )(?<![<>]=)(?<![<>]= )(?<!^\.)"
_AFTER_NUMBER = r"(?![.,:/~-]\d|[%‰^])"


def tokens(text: str) -> tuple[str, ...]:
    """Return the words, numbers and signs of a text, without case or other punctuation."""
    return tuple(_TOKEN.findall(_SILENT.sub("", text.casefold())))


@functools.lru_cache(maxsize=256)
def alphanumerics(text: str) -> str:
    """Return only the letters and digits of a text, in one case."""
    return _NOT_A_LETTER.sub("", text.casefold())


def _alone(pattern: str, text: str) -> str:
    """Return `pattern` so that it matches no part of a longer word, number or signed term."""
    before = "" if re.match(f"[{UNSPACED}]", text) else rf"(?<!{LETTER})(?<!\w\w-)"
    after = "" if re.match(f"[{UNSPACED}]", text[-1:]) else rf"(?!{LETTER}|[#♯♭+]|-(?![\w-]))"
    before += _BEFORE_NUMBER * text[:1].isdigit()
    after += _AFTER_NUMBER * text.rstrip(".")[-1:].isdigit()
    return f"{before}(?:{pattern}){after}"


def loose_pattern(text: str, written: str) -> str:
    """Return a pattern for the tokens of `text` in any case and punctuation, or for the text as it was `written`."""
    pattern, previous = "", ""
    for token in tokens(text):
        if previous:
            digits_meet = previous[-1].isdigit() and token[0].isdigit()
            pattern += rf"(?![-./:]\d){_GAP}{{1,3}}" if digits_meet else rf"(?!(?<=\W)-\d|\s-\d){_GAP}{{0,3}}"
            pattern += r"\s?" * (token == "-")
        pattern += (",?" if token.isdigit() and len(token) > 3 else "'?").join(map(re.escape, token))
        previous = token
    asks = "(?:[?]'?)?" * text.endswith(("?", "?'"))  # its own question mark is no hedge
    return _alone(rf"(?![A-Z][.)] )(?i:{pattern}){asks}|{re.escape(text)}|{re.escape(written)}", text)


def strict_pattern(text: str, others: Collection[str]) -> str:
    """Return a pattern for `text` with its punctuation; and with its case and spaces, if `others` differ only so."""

    def squeezed(spelling: str) -> str:
        return "".join(spelling.casefold().split()).removesuffix(".")

    if squeezed(text) in map(squeezed, others):
        return _alone(re.escape(text), text)
    pieces = re.findall(r"[\w.]+|\S", text.removesuffix("."))
    return _alone("(?i:{})".format(r"(?:\s|(?<!\w)|(?!\w))".join(map(re.escape, pieces))), text)
