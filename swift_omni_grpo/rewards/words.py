"""Splits text into words, in scripts with spaces and without."""

import re

# Han, kana and Thai: written without spaces, so each character counts as a word.
UNSPACED = "\u0e01-\u0e5b\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_MARKS = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # parts of words that `\w` leaves out
LETTER = rf"[^\W_{UNSPACED}]"
_WORD = re.compile(rf"[{UNSPACED}]|(?<!{LETTER})-?\d+(?:\.\d+)?(?!{LETTER})|(?:{LETTER}|[{_MARKS}])+[+#♯♭]{{0,2}}")
_SILENT = re.compile(r"'|(?<=\d),(?=\d{3}(?!\d))")


def words(text: str) -> tuple[str, ...]:
    """The words of folded text, without case or punctuation. Numbers keep their sign and their decimal point."""
    return tuple(_WORD.findall(_SILENT.sub("", text.casefold())))
