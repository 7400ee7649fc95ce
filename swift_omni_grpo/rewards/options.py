"""Reads a row's question and options, and finds which options an answer names by their text."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from string import ascii_uppercase

import regex

from swift_omni_grpo.rewards.answers import agreed, boxes, final_answers, fold_signs, statements, undecorated
from swift_omni_grpo.rewards.hedges import asserted
from swift_omni_grpo.rewards.normalization import UNSPACED
from swift_omni_grpo.rewards.spelling import MASKS, alphanumerics, loose_pattern, strict_pattern

Messages = Iterable[object] | None

_LABEL = re.compile(rf"(?:(?<![^\s,;:?>。{UNSPACED}])|(?=[(\[【]))[(\[【]?([A-Z])[.):\]】、]")
_SENTENCE_END = re.compile(r"(?<!\b[MD]r)(?<!\b[Mr]s)[.?!]\s|。")


class Options:
    """A question's options, as a text for each letter.

    In an answer, each option's text is masked by one private-use character, so that its words are not parsed as prose.
    """

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = {key: text.strip() for key, text in texts.items()}
        self._letters = {text: alphanumerics(_plain(text)) for text in self.texts.values()}
        self._first = {text: key for key, text in reversed(self.texts.items())}
        self._masks = {key: chr(0xE000 + index) for index, key in enumerate(self._first.values())}

    def same_as(self, key: str) -> str:
        """Return the first letter whose option has the same text as `key`'s, since such options count as one."""
        return self._first[text] if (text := self.texts.get(key)) else key

    def named_in(self, statement: str) -> set[str]:
        """Return the letters of the options whose masks are in `statement`."""
        return {key for key, mask in self._masks.items() if mask in statement}

    def statements(self, answer: str) -> list[str]:
        """Return the answer's statements, without decoration and with the options' texts masked."""
        answer = re.sub(f"[{MASKS}]", " ", answer)
        if boxes(answer) and _plain(answer) not in map(_plain, self._first):
            boxed, brace, rest = answer.rpartition("}")  # masking would remove the braces, so the boxes wait
            answer = boxed + brace + rest[: len(rest) - len(rest.lstrip())] + self._masked(rest)
            return [self._masked(part) for part in statements(answer)]
        return statements(self._masked(answer))

    def only(self, text: str, find: "Callable[[Options, str], set[str]]" = named_in) -> str | None:
        """Return the one option that a completion asserts, or None."""
        parts = [part for answer in final_answers(text) for part in self.statements(answer)]
        return agreed(agreed(asserted(part, functools.partial(find, self))) for part in parts)

    def _masked(self, text: str) -> str:
        # Patterns are slow to compile, so only those of options whose letters are in the text are tried.
        letters = alphanumerics(_plain(text))
        present = [option for option in self._first if self._letters[option] in letters]
        # Markdown's characters stay only where they may be what tells two options apart.
        text = text if any(self._similar(option) or not self._letters[option] for option in present) else _plain(text)
        # The longest first, so that "electric guitar" does not name "guitar" too.
        for option in sorted(present, key=len, reverse=True):
            text = regex.sub(self._pattern(option), self._masks[self._first[option]], text)
        return _plain(text)

    def _similar(self, option: str) -> list[str]:
        """Return the other options that differ from this one only in punctuation, spaces or case."""
        return [text for text, letters in self._letters.items() if letters == self._letters[option] and text != option]

    def _pattern(self, option: str) -> str:
        """Return the pattern that finds an option's text in an answer."""
        if not self._letters[option]:  # a symbol
            return rf"(?<!\S)(\*\*|[`$])?{re.escape(option)}(?(1)\1)(?=\.?$)" if option else "(?!)"
        if (letter := option.removesuffix(".")).upper() in self.texts and len(letter) == 1:
            # Alone it is a label, unless its case says otherwise.
            labelled = rf"(?<!\w){self._first[option]}[.):]\s*{letter}(?![\w#♯♭+-])"
            return labelled + rf"|(?<![\w']){letter}(?=\W*$)" * letter.islower()
        similar = self._similar(option)
        return strict_pattern(option, similar) if similar else loose_pattern(_plain(option), option)


@functools.lru_cache(maxsize=256)
def _plain(text: str) -> str:
    return undecorated(text.replace("_", " "))


def question(messages: Messages) -> str:
    """Return the text of the user's last turn. In training the completion follows it, and is not part of the prompt."""
    turns = [turn.get("content") for turn in messages or () if isinstance(turn, Mapping) and turn.get("role") == "user"]
    content = turns[-1] if turns else None
    if isinstance(content, list):
        return "\n".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content or ""


def read_options(options: object, messages: Messages = None) -> Options:
    """Return a row's options, from its `options` column if it has one, or else from the prompt."""
    if isinstance(options, Mapping) and options:
        return Options({str(key).upper(): fold_signs(str(text)) for key, text in options.items() if text is not None})
    if isinstance(options, list | tuple) and options:
        texts = [fold_signs(str(text)).strip() for text in options]
        # Chords such as "E:min" only look lettered.
        labels = [label for text in texts if (label := _LABEL.match(text)) and not re.match(r".:\S", text)]
        if sorted(label[1] for label in labels) == list(ascii_uppercase[: len(texts)]):
            return Options({label[1]: label.string[label.end() :] for label in labels})
        keys = [*ascii_uppercase, *map(str, range(26, len(texts)))]  # a set of labels may outrun the alphabet
        return Options(dict(zip(keys, texts, strict=False)))
    return Options(_lettered(options if isinstance(options, str) and options else question(messages)))


def _last_run(labels: list[re.Match[str]]) -> list[re.Match[str]]:
    """Return the last run of labels that goes A, B and so on."""
    runs: list[list[re.Match[str]]] = [[]]
    for label in labels:
        if label.group(1) == "A":
            runs.append([label])
        elif ord(label.group(1)) - ord("A") == len(runs[-1]):
            runs[-1].append(label)
    return next((run for run in reversed(runs) if len(run) > 1), [])


@functools.lru_cache(maxsize=64)
def _lettered(prompt: str) -> dict[str, str]:
    """Return the options that a prompt lists, by their letters."""
    prompt = fold_signs(prompt)
    labels = list(_LABEL.finditer(prompt))
    run = _last_run(labels)
    if not run:
        return {}
    # In a list with one option a line, a letter inside a line is part of that option's text.
    lines = _last_run([label for label in labels if prompt[label.start() - 1 : label.start()] in ("\n", "")])
    if lines and "\n" not in prompt[lines[-1].end() : run[0].start()]:
        run = lines
    ends = [label.start() for label in run[1:]] + [len(prompt)]
    texts = [prompt[label.end() : end].strip().partition("\n")[0] for label, end in zip(run, ends, strict=True)]
    if "\n" not in prompt[run[0].start() : run[-1].start()]:
        texts[-1] = _SENTENCE_END.split(texts[-1])[0]  # an instruction may follow on the same line
    return {label.group(1): text.strip(" ,;") for label, text in zip(run, texts, strict=True)}
