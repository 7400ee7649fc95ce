"""What holds for every built-in reward, whatever the completion."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_omni_grpo.errors import UpstreamError
from swift_omni_grpo.rewards import lookup, omni_math, probe_answers, symbolic
from swift_omni_grpo.utils.processes import is_alive

WORDS = st.lists(st.text("bcdxyzé狗猫叫", min_size=2, max_size=6), min_size=1, max_size=8).map(" ".join)
NUMBERS = st.integers(-(10**8), 10**12) | st.floats(-1e6, 1e20) | st.integers(0, 10**9).map("{:,}".format)
SPAN = st.lists(st.floats(0, 1e4).map(lambda seconds: round(seconds, 15)), min_size=2, max_size=2).map(sorted)
SPANS = SPAN | st.lists(SPAN, min_size=1, max_size=3)
BOX = st.lists(st.integers(0, 999), min_size=4, max_size=4, unique=True).map(sorted)
BOXES = BOX | st.lists(BOX, min_size=1, max_size=3)
# For each accuracy reward: one solution, and all that a data set might hold.
SOLUTIONS = {
    "omni_choice": ("B", st.sampled_from("ABCDI") | WORDS),
    "omni_multi_choice": ("A,C", st.lists(st.sampled_from("ABCDI"), min_size=1) | WORDS),
    "omni_label": ("happy", WORDS | st.integers()),
    "omni_yes_no": ("yes", st.sampled_from(["Yes", "no", "是", "否", True, False, 1, 0])),
    "omni_number": ("3 s", NUMBERS),
    "omni_relative_error": (3, NUMBERS),
    "omni_math": ("3", st.fractions(-99, 99, max_denominator=99) | st.sampled_from(["x^2", "\\sqrt{2}", "(1, 2)"])),
    "omni_wer": ("a dog barks 三 times " * 50, WORDS),
    "omni_cer": ("a dog barks 三 times " * 50, WORDS),
    "omni_rouge": ("a dog barks 三 times " * 50, WORDS),
    "omni_temporal_iou": ([1, 3], SPANS),
    "omni_temporal_iou_r1": ([1, 3], SPANS),
    "omni_box_iou": ([[0, 0, 3, 3], [1, 1, 9, 9]], BOXES),
    "omni_point": ([0, 0, 3, 3], BOXES),
    "omni_bleu": ("a dog barks 三 times " * 50, WORDS),
    "omni_chrf": ("a dog barks 三 times " * 50, WORDS),
}
EVERY = [*SOLUTIONS, "omni_format", "omni_auto"]
PIECES = [
    "A", "B", "c", "0", "1", "3", "9", " ", "\n", "(", ")", "[", "]", "{", "}", ".", ",", ":", "-", "/", "^", "e", "%",
    "$", "*", "=", "s", "\\", "\\(", "\\boxed{", "\\frac{1}{0}", "yes", "no", "not ", " or ", " to ", "one ",
    "answer is ", "hundred ", "dog", "答案是", "一", "万", "点", "分之", "狗", "²", "½", "\u0663", "\u0130",
    "\u017f", "\ufdfa", "\ud800", "\0", "<answer>", "</answer>", "<think>", "</think>", "<context>",
]  # fmt: skip
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)


def score(name, completion, **row):
    solution = SOLUTIONS.get(name, SOLUTIONS["omni_choice"])[0]
    row = {"solution": solution, "duration": 30, "problem_type": "choice", "options": ["a cat", "狗 3", "dog"], **row}
    return lookup(name).score([completion], {key: [value] for key, value in row.items()})[0]


@given(TEXTS)
def test_no_text_raises_or_scores_outside_0_to_1(text):
    for name in EVERY:
        assert 0 <= score(name, text) <= 1


@pytest.mark.parametrize("name", SOLUTIONS)
@settings(max_examples=15)
@given(st.data())
def test_the_gold_answer_scores_1_but_not_in_the_reasoning(name, data):
    solution = data.draw(SOLUTIONS[name][1])
    if not isinstance(solution, list) and data.draw(st.booleans()):
        solution = f"<answer>{solution}</answer>"
    gold, wrong = probe_answers(name, {"solution": solution})
    right = [gold, gold * 3, f"<think>{wrong}</think>\n{gold}"]
    not_right = [wrong, f"<think>{gold}</think>", f"<think>{gold}", f"{gold}</think>{wrong}"]
    assert [score(name, text, solution=solution) for text in right] == [1] * len(right)
    assert [score(name, text, solution=solution) < 1 for text in not_right] == [True] * len(not_right)
    assert score(name, gold + wrong, solution=solution) == 0


@settings(max_examples=20)
@given(TEXTS.filter(lambda text: "<" not in text))
def test_saying_it_again_earns_nothing_extra(text):
    for name in SOLUTIONS:
        assert score(name, f"<answer>{text}</answer>" * 2) == score(name, f"<answer>{text}</answer>")


@given(TEXTS)
def test_no_text_is_right_for_two_solutions(text):
    for name, solutions in {"omni_yes_no": ["yes", "no"], "omni_number": [0, 1, 3, 9], "omni_choice": "ABC"}.items():
        assert sum(score(name, text, solution=solution) for solution in solutions) <= 1


MEGABYTE = 1_000_000
UNITS = ["A ", "9", "1 to 2, ", "9^", "\n", "(", "\\boxed{", "<answer>", "answer is ", "一万", "\ufdfa", "\u0301\u0316"]
UNITS += [", i ", "x=1 ", "-", ", but "]


def cpu_seconds():
    """Of this thread, and of omni_math's worker with the children that it has lost."""
    worker = symbolic._verifier._process
    family = [parent := psutil.Process(worker.pid), *parent.children()]
    return time.thread_time() + sum(sum(process.cpu_times()[:4]) for process in family)


@pytest.fixture(scope="module")
def degenerate():
    texts = [unit * (MEGABYTE // len(unit.encode())) for unit in UNITS]
    texts.append("".join(f"<answer>{number}</answer>" for number in range(MEGABYTE // 20)))
    texts.append("".join(f"{number}-{number}.5 \\boxed{{{number}}} " for number in range(MEGABYTE // 25)))
    texts.append("".join(f"<answer>{number}" + "答案是A一万\ufdfa" * (MEGABYTE // 76) for number in range(4)))
    for name in EVERY:
        score(name, "1")  # imports are not scoring
    return texts


@pytest.mark.parametrize("name", EVERY)
def test_a_degenerate_megabyte_is_scored_within_a_second(name, degenerate):
    for text in degenerate:
        started = cpu_seconds()
        assert 0 <= score(name, text) <= 1
        assert cpu_seconds() - started < 1, text[:20]


def test_math_gives_up_on_a_tower_of_powers_from_any_thread_and_goes_on(monkeypatch):
    logged = []
    monkeypatch.setattr(symbolic.logger, "warning", logged.append)
    texts = ["\\boxed{9^{9^{9^{9}}}}", "6/2", "4", "1+2"]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda text: omni_math(text, "3"), texts)) == [0, 1, 0, 1]
    assert len(logged) == 1 and "9^{9" in logged[0]


def test_a_frozen_math_worker_is_an_error_and_is_ended(monkeypatch):
    assert omni_math("6/2", "3") == 1
    worker = psutil.Process(symbolic._verifier._process.pid)
    family = [worker, *worker.children()]
    os.killpg(worker.pid, signal.SIGSTOP)
    symbolic._verifier._socket.settimeout(0.1)
    with pytest.raises(UpstreamError, match="omni_math's worker gave no reply"):
        omni_math("6/2", "3")
    psutil.wait_procs(family, timeout=1)
    assert not any(map(is_alive, family))


def test_importing_the_rewards_imports_no_heavy_library():
    heavy = {"torch", "numpy", "sympy", "jiwer", "httpx", "openai", "pydantic", "pint", "sacrebleu"}
    code = f"import sys, swift_omni_grpo.rewards; sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)
