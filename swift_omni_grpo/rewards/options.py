"""A row's question and its options, and which of them an answer names by their text."""

import functools
import re
from collections.abc import Callable, Mapping
from string import ascii_uppercase
from typing import Any

from swift_omni_grpo.rewards.answers import agreed, boxes, final_answers, fold, statements, undecorated
from swift_omni_grpo.rewards.doubt import asserted
from swift_omni_grpo.rewards.words import LETTER, UNSPACED, words

MASKS = "\ue000-\uf8ff"  # each option's text is replaced by one of these, so that its words are not read as ours

_LABEL = re.compile(rf"(?:(?<![^\s,;:?>。{UNSPACED}])|(?=[(\[【]))[(\[【]?([A-Z])[.):\]】、]")
_SENTENCE_END = re.compile(r"(?<!\b[MD]r)(?<!\b[Mr]s)[.?!]\s|。")


class Options:
    """Each option's text by its letter."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = {key: undecorated(text.replace("_", " ")) for key, text in texts.items()}
        self._first = {text: key for key, text in reversed(self.texts.items())}
        self._keys = {chr(0xE000 + index): key for index, key in enumerate(self._first.values())}

    def same_as(self, key: str) -> str:
        """Options with one text are one option."""
        return self._first[text] if (text := self.texts.get(key)) else key

    def named_in(self, statement: str) -> set[str]:
        return {key for mask, key in self._keys.items() if mask in statement}

    def statements(self, answer: str) -> list[str]:
        """The answer's statements, undecorated and masked."""
        answer = re.sub(f"[{MASKS}_]", " ", answer)
        if boxes(answer) and undecorated(answer) not in self._first:
            return [self._masked(undecorated(part)) for part in statements(answer)]
        return statements(self._masked(undecorated(answer)))

    def only(self, text: str, find: "Callable[[Options, str], set[str]]" = named_in) -> str | None:
        """The one option that a completion asserts."""
        parts = [part for answer in final_answers(text) for part in self.statements(answer)]
        return agreed(agreed(asserted(part, functools.partial(find, self))) for part in parts)

    def _masked(self, text: str) -> str:
        spellings = [words(option) for option in self._first]
        # The longest first, so that "electric guitar" does not name "guitar" too.
        for mask, key in sorted(self._keys.items(), key=lambda item: -len(self.texts[item[1]])):
            option = self.texts[key]
            parts, spelt = words(option), re.escape(option)
            if not parts:  # a symbol
                spelt = rf"(?<!\S){spelt}(?=\.?$)" if option else "(?!)"
            elif len(option) == 1 and option.upper() in self.texts:  # alone it is a label
                spelt = rf"{key}[.):]\s*{spelt}"
            elif spellings.count(parts) == 1:  # else case or punctuation is what tells them apart
                loose = rf"[^\w{MASKS}]{{0,3}}".join("'?".join(map(re.escape, part)) for part in parts)
                asks = "(?:[?]'?)?" * option.endswith(("?", "?'"))  # its own question mark is no doubt
                spelt = rf"(?![A-Z][.)] )(?i:{loose}){asks}|{spelt}"
            before = "" if re.match(f"[{UNSPACED}]", option) else rf"(?<!{LETTER})(?<!\d[.,:/])(?<!-(?=\d))(?<!\w\w-)"
            after = "" if re.match(f"[{UNSPACED}]", option[-1:]) else rf"(?!{LETTER}|[#♯♭+]|(?<=\d)[.,:/]\d)"
            text = re.sub(f"{before}(?:{spelt}){after}", mask, text)
        return text


def question(messages: Any) -> str:
    """The text of the user's last turn. In training the completion follows it, and must not pass for the prompt."""
    turns = [turn.get("content") for turn in messages or () if isinstance(turn, Mapping) and turn.get("role") == "user"]
    content = turns[-1] if turns else None
    if isinstance(content, list):
        return "\n".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content or ""


def read_options(options: object, messages: object = None) -> Options:
    """From the column if the row has one, or else from the prompt."""
    if isinstance(options, Mapping) and options:
        return Options({str(key).upper(): fold(str(text)) for key, text in options.items() if text is not None})
    if isinstance(options, list | tuple) and options:
        texts = [fold(str(text)).strip() for text in options]
        # Chords such as "E:min" only look lettered.
        labels = [label for text in texts if (label := _LABEL.match(text)) and not re.match(r".:\S", text)]
        if sorted(label[1] for label in labels) == list(ascii_uppercase[: len(texts)]):
            return Options({label[1]: label.string[label.end() :] for label in labels})
        return Options(dict(zip(ascii_uppercase, texts, strict=False)))
    return Options(_lettered(options if isinstance(options, str) and options else question(messages)))


@functools.lru_cache(maxsize=64)
def _lettered(prompt: str) -> dict[str, str]:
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
