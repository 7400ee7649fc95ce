"""Splits text into words, in scripts with spaces and without."""

import regex

# Scripts that are written without spaces, so that each character counts as a word. The ranges suit `re` too.
UNSPACED = (
    "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar and Khmer
    "\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua000-\ua48c\ua980-\ua9df"  # Tai, Balinese, Yi and Javanese
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3105-\u312f\u31f0-\u31ff"  # kana and Bopomofo
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)
LETTER = rf"[^\W_{UNSPACED}]"
_PART = r"[\p{L}\p{M}\p{N}]"  # marks carry the vowels and tones of many scripts
_SPACED = rf"[{_PART}--[{UNSPACED}]]"
_WORD = regex.compile(
    rf"[{_PART}&&[{UNSPACED}]]|(?<!{_SPACED})-?\d+(?:\.\d+)?(?!{_SPACED})|{_SPACED}+[+#♯♭]{{0,2}}", regex.V1
)
_SILENT = regex.compile(r"['\p{Default_Ignorable_Code_Point}\N{ARABIC TATWEEL}]|(?<=\d),(?=\d{3}(?!\d))")


def words(text: str) -> tuple[str, ...]:
    """Return the words of folded text, without case or punctuation. Numbers keep their sign and decimal point."""
    return tuple(_WORD.findall(_SILENT.sub("", text.casefold())))
