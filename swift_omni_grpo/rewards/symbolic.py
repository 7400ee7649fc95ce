"""`omni_math`: checks with math-verify that the answer is the same expression as the solution."""

import atexit
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading

from swift_omni_grpo.errors import UpstreamError
from swift_omni_grpo.rewards.answers import NO_ANSWER, agreed, boxes, final_answers, references, statements, undecorated
from swift_omni_grpo.rewards.hedges import OR, is_hedged
from swift_omni_grpo.rewards.normalization import UNSPACED, plain_words
from swift_omni_grpo.rewards.number import read_number
from swift_omni_grpo.rewards.numerals import improper
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.rewards.units import Unit, disagree, only_unit, units_after_boxes
from swift_omni_grpo.utils.processes import start_helper
from swift_omni_grpo.utils.upstream import logger

CPU_SECONDS = 0.8
_REPLY_TIMEOUT = 100  # of the clock, and so with room for imports from a network file system
_LONGEST_EXPRESSION = 1000
_HEDGED = "?"
_DELIMITED = re.compile(r"\$\$?([^$]{1,1000})\$|\\[(\[]((?:[^\\]|\\[^()\[\]]){1,1000})\\[)\]]")
_CONJUNCTION = re.compile(rf",?\s?(?:\\text\{{\s?(?:or|and|或|和)\s?\}}|\band\b|和|{OR})", re.I)
_DEGREES = re.compile(r"(?<=[\d}])\s?(?:°|度|\^\{?\\circ\}?|\\?degrees?\b)")
_COMMAND = re.compile(r"\\(?:text\w{0,2}|mathrm|begin|end|operatorname)\{[^{}]{0,40}\}|\\[a-zA-Z]+")
_FUNCTION = re.compile(r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|log|ln|exp)(?![a-zA-Z])")
_RADICAND = re.compile(r"\\sqrt\s?(?:\(([^()]{1,100})\)|(\d+))")
_PROSE = re.compile(rf"[a-zA-Z]{{4}}|\b(?:is|it|so|the|not)\b|\d [a-z]{{3}}|[{UNSPACED}]", re.I)
# math-verify takes whatever closes an expression for a unit, and drops it: the t of 2s + 3t, or \text{ million}.
_LAST_VARIABLE = re.compile(r"(?<=[\d}\s])[a-z]$")
_LAST_PRODUCT = re.compile(r"(?<=[\d}\s])(ab|bc|by)$")  # of its units, these are rather algebra
_NUMBER_AND_TEXT = re.compile(r"-?(?:[\d./]|,\d{3})+[\\,;~ ]*\\text\{[^{}]*\}")
_CONSTANT = re.compile(r"(?:\w ?= ?)?(?:\\(?:[dt]?frac|sqrt|pi|times|cdot)|[^\w\\]|\d)+(?:\\[ ,;:!]|\s)*")
_SYMBOLS = str.maketrans({"√": " sqrt", "π": " pi ", "\u00d7": r"\times ", "÷": r"\div ", "∞": r"\infty ", "、": ","})


class Verifier:
    """Runs math-verify in a process of its own, since its timeouts are signals, which only a main thread receives."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.close)

    def equal(self, gold: str, answer: str) -> bool:
        """Return whether two LaTeX expressions are equal. An answer that takes too long to evaluate is not."""
        with self._lock:
            try:
                reply = self._ask(json.dumps([gold, answer]).encode() + b"\n")
            except BaseException as error:
                self.close()  # or its late reply would answer the next question
                if not isinstance(error, OSError):
                    raise
                raise UpstreamError(
                    f"omni_math's worker gave no reply ({error}); its own error, if any, is above. "
                    'Check that `python -c "import math_verify"` works.'
                ) from error
        if reply == b"killed":
            logger.warning(f"omni_math: {answer!r:.80} scores 0: it was not evaluated in {CPU_SECONDS} CPU seconds.")
        return reply == b"equal"

    def _ask(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._socket, theirs = socket.socketpair()
            self._socket.settimeout(_REPLY_TIMEOUT)
            command = [sys.executable, "-m", "swift_omni_grpo.rewards.math_worker", str(CPU_SECONDS)]
            env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            with theirs:  # the worker ends when our side closes, however we die
                self._process = start_helper(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=env)
        self._socket.sendall(request)
        if not (reply := self._socket.recv(16)):
            raise ConnectionError("it ended")
        return reply

    def close(self) -> None:
        if self._process is not None:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._socket.close()
            self._process = None


_verifier = Verifier()


def _expression(statement: str) -> str:
    """Return a statement as LaTeX. Several results become a set, which equals no single one of them."""
    if is_hedged(_CONJUNCTION.sub(" ", re.sub(r"\\neq?\b|≠", "", statement))):
        return _HEDGED + " ".join(plain_words(undecorated(statement)))  # for a solution such as "no solution"
    bare = statement if re.search("sin|cos|tan|cot|sec|csc", statement) else _DEGREES.sub("", statement)
    bare = bare.replace("$", "") if re.search(OR, bare, re.I) else bare  # an alternative may stand outside them
    marked = dict.fromkeys(dollars or brackets for dollars, brackets in _DELIMITED.findall(bare))
    text = re.sub(r"(?<=[\w)])\*\*(?=[\w(])", "^", ", ".join(marked) or bare).replace("**", "")
    text = _FUNCTION.sub(r"\\\1", _CONJUNCTION.sub(",", text.translate(_SYMBOLS))).strip("`.。 \n")
    text = _RADICAND.sub(lambda match: f"\\sqrt{{{match[1] or match[2]}}}", text)
    text = re.sub(r"(?<=\d)\s+(?=\d)", ", ", improper(text))  # math-verify would add them
    if not (_PROSE.search(_COMMAND.sub(" ", text)) or _NUMBER_AND_TEXT.fullmatch(text)):
        text = _LAST_PRODUCT.sub(r"\1\\;", text)
        return text if _unit(text) else _LAST_VARIABLE.sub(r"\g<0>\\;", text)
    # math-verify would take the last number of a sentence, whatever else that offers.
    if number := read_number(statement):
        return f"{number.value}\\%" if number.is_percent else str(number.value)
    return f"\\text{{{text.casefold()}}}"


def _unit(latex: str) -> frozenset[Unit]:
    """Return the unit that follows a constant, if one does. math-verify drops it without comparing it."""
    constant = _CONSTANT.match(latex)
    if constant is None or constant[0].count("{") != constant[0].count("}"):
        return frozenset()
    return only_unit(latex[constant.end() :])


def _read(text: str) -> tuple[str, frozenset[Unit]] | None:
    """Return the one result that `text` commits to, as LaTeX and its units, or None."""
    answers = [_CONJUNCTION.sub(",", answer) if boxes(answer)[1:] else answer for answer in final_answers(text)]
    if not (latex := agreed(", ".join(dict.fromkeys(map(_expression, statements(answer)))) for answer in answers)):
        return None
    number = read_number(text) if re.fullmatch(r"-?[\d/]+", latex) else None  # a sentence has lost its unit by now
    return latex, number.units if number else _unit(latex) or units_after_boxes(text)


@reward
def omni_math(completion: str, solution: object) -> float:
    """Return 1 if the completion's result is mathematically equal to the solution, and in no other unit; else 0."""
    golds = references("omni_math", solution, _read, r"'\frac{1}{2}'")
    answer, units = _read(completion) or ("", frozenset())
    comparable = [gold for gold, gold_units in golds if not disagree(units, gold_units)]
    if answer in comparable:
        return 1.0
    if not answer or _HEDGED in answer or len(answer) > _LONGEST_EXPRESSION:
        return NO_ANSWER
    return float(any(_verifier.equal(gold, answer) for gold in comparable))
