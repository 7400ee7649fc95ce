"""No wrong, hedged, negated or withdrawn answer is paid, and a plainly marked one is."""

# ruff: noqa: RUF001

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_omni_grpo.rewards import lookup
from swift_omni_grpo.rewards.answers import NO_ANSWER

SOUNDS = ["a cat", "a dog barking", "rain"]
CHORDS = ["E:min/1", "A:min/1", "D:maj/1", "F:maj/1"]


def score(name, completion, solution, options=None):
    row = {"solution": [solution], "options": [options], "duration": [100]}
    return lookup(f"omni_{name}").score([completion], row)[0]


# Each group: a reward, a solution, the options, the score, and completions that earn it.
READINGS = [
    ("number", 10, None, 0, ["It rings three times in the 10-second clip.", "It rings once in 10 seconds",
                             "It rings one time in 10 s", "It rings often in the 10 second clip", "十秒内响了3次"]),
    ("number", 3, None, 0, ["less than 3", "more than three", "at least 3", "up to 3", "over 3", "< 3", ">= 3", "3+",
                            "x != 3", "x \\le 3", "3 or more", "3 and up", "至少三次", "3次以上", "不到3次", "3?", "3k",
                            "3 squared", "half of 3", "3 and a half", "The answer is 3. It's 4.", "3. No, wait",
                            "The answer is 3. That is wrong.", "\\boxed{3} or 4", "It cannot be \\boxed{3}"]),
    ("number", 1, None, 0, ["I cannot tell which one", "这是一个难题", "This is a hard one", "the loud one", "一言难尽",
                            "One moment", "no one", "all at once", "Once the bell rings"]),
    ("number", 1, None, 1, ["one", "There is one dog.", "It rings once.", "一", "一次", "响了一次", "有一只狗"]),
    ("number", "1/5", None, 0, ["<answer>sqrt(1/5)</answer>", "log(0.2)", "0.2 pi", "|-0.2|"]),
    ("number", 5, None, 1, ["Answer: The answer is 5", "Final answer: the final answer is **5**.", "【答案】5",
                            "Maybe 4? No. The answer is 5. No other bell is heard in the 10 seconds.",
                            "Those that are not divisible by 3 number exactly \\boxed{5}."]),
    ("number", 2, None, 1, ["It rings twice."]),
    ("choice", "A", ["A dog barking", "A bell ringing"], 0, ["Answer: A bell is ringing", "A bell ringing"]),
    ("choice", "A", None, 0, ["Answer: A bell is ringing", "The answer is a bell", "Vitamin A", "A-flat"]),
    ("choice", "B", None, 0, ["B; C; D", "B C D", "B\nC", "The answer is B. Actually, it's C.", "B and definitely C",
                              "The answer is B. It's C.", "\\boxed{B}. The answer is C", "B?", "~~B~~", "B. No, C",
                              "anything but B", "The wrong answer is B", "I don't think the answer is B",
                              "The answer is B, the answer is C", "B, and C too", "If the answer is B", "B不对",
                              "The answer is B. B is wrong.", "答案可能是B", "答案是B。不对，是C"]),
    ("choice", "B", SOUNDS, 1, ["The answer is B. There is no cat or rain in the clip.", "Answer: B\nReason: no cat",
                                "The answer is B because it is not a cat.", "Wait, is it A? No. The answer is B.",
                                "Answer: B. a dog barking", "The answer is B. It is not a cat.", "B: a dog barking"]),
    ("choice", "D:maj/1", CHORDS, 0, ["<answer>D</answer>", "F:maj/1", "A:min/1"]),
    ("choice", "D:maj/1", CHORDS, 1, ["<answer>C</answer>", "D:maj/1", "C. D:maj/1"]),
    ("choice", "A", ["piano", "drums", "piano"], 1, ["<answer>piano</answer>", "A", "C"]),
    ("choice", "B", ["Ms. Small", "Mr. Big"], 1, ["【答案】B", "The answer is Mr. Big.", "Mr Big"]),
    ("choice", "B", ["Yes", "Not sure, or no"], 1, ["Not sure, or no", "The answer is B. Not sure, or no"]),
    ("choice", "B", ["Who is it?", "Where is it?"], 1, ["Where is it?", "B. Where is it?"]),
    ("choice", "B", ["REcord", "reCORD"], 1, ["reCORD"]),
    ("choice", "B", ["REcord", "reCORD"], 0, ["REcord", "record"]),
    ("choice", "B", ["<", ">"], 1, [">", "The answer is >"]),
    ("choice", "B", ["2", "5"], 0, ["less than 5", "-5", "5/2", "2.5"]),
    ("choice", "B. No sound", None, 1, ["B"]),
    ("label", "happy", ["happy", "sad"], 0, ["He doesn't sound happy.", "hardly happy", "far from happy", "un-happy",
                                             "He is never very happy", "happy? No.", "more happy than sad"]),
    ("label", "not happy", ["happy", "not happy"], 1, ["He is not happy."]),
    ("label", "Mr. Big", None, 1, ["The answer is Mr. Big."]),
    ("multi_choice", "doubt, fear", None, 1, ["fear and doubt"]),
    ("yes_no", "yes", None, 0, ["I don't know if that's true", "Yes is wrong", "Yes, or not", "Yes, not really",
                                "Whether it is true", "It is hardly true", "Yes?", "是吗"]),
    ("yes_no", "yes", None, 1, ["Yes, the dog does not stop barking.", "That is correct.", "Yes! It does."]),
    ("yes_no", "no", None, 1, ["No, there is no dog or cat.", "The statement is false.", "No, that's not true."]),
    ("math", "75°", None, 1, ["<answer>75</answer>", "75°", "75^\\circ", "\\boxed{75^{\\circ}}", "75 degrees", "75度"]),
    ("math", "75", None, 1, ["75°"]),
    ("math", "75°", None, 0, ["57", "\\sin 75°", "less than 75°", "x \\neq 75", "x < 75"]),
    ("math", "1/2", None, 0, ["It is not $1/2$", "maybe 1/2", "\\boxed{1/2} or 1/3", "\\boxed{1/2}. Wait, no."]),
    ("math", "\\{1, 2\\}", None, 1, ["x = \\boxed{1} or x = \\boxed{2}"]),
    ("math", "\\text{No solution}", None, 1, ["no solution"]),
    ("math", "So \\boxed{3}. Could it be 4? It might not.", None, 1, ["3"]),
    ("temporal_iou", [2, 7.5], None, 1, ['{"end": 7.5, "start": 2}', "end: 7.5, start: 2",
                                         '[{"end": 4, "label": "dog", "start": 2}, {"end": 7.5, "start": 4}]']),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "completion", "solution", "options", "expected"),
    [(name, text, *group) for name, *group, texts in READINGS for text in texts],
)
def test_reading(name, completion, solution, options, expected):
    assert score(name, completion, solution, options) == expected


# For each answer reward: its options, and solutions that exclude each other, each with ways to say it.
NUMBERS = {3: ["3", "three", "3 times"], 40: ["40", "forty"], 0.25: ["0.25", "1/4"]}
SPANS = {"[2, 7]": ["2 to 7", "[2, 7]", "0:02 - 0:07"], "[20, 31]": ["20 to 31", '{"start": 20, "end": 31}']}
TEXTS = {"the dog barks": ["The dog barks"], "rain falls": ["rain falls"]}
TRANSLATIONS = {text: [text] for text in TEXTS}  # their case counts
ANSWERS = {
    "choice": (SOUNDS, {"A": ["A", "(A)", "a cat"], "B": ["B", "B. a dog barking", "**B**"], "C": ["C", "rain"]}),
    "multi_choice": (SOUNDS, {"A,C": ["A, C", "AC", "a cat and rain"], "B": ["B", "a dog barking"]}),
    "label": (["happy", "sad", "calm"], {"happy": ["happy", "Happy"], "sad": ["sad"], "calm": ["calm"]}),
    "yes_no": (None, {"yes": ["yes", "True"], "no": ["no", "False"]}),
    "number": (None, NUMBERS),
    "relative_error": (None, NUMBERS),
    "math": (None, {"3": ["3", "$3$", "6/2"], "x^2": ["x^2", "$x^{2}$"], "\\sqrt{2}": ["\\sqrt{2}"]}),
    "temporal_iou": (None, SPANS),
    "temporal_iou_r1": (None, SPANS),
    "box_iou": (None, {"[2, 2, 7, 7]": ["[2, 2, 7, 7]", "(2,2),(7,7)"], "[20, 20, 31, 31]": ["[20, 20, 31, 31]"]}),
    "point": (None, {"[2, 2, 7, 7]": ["[3, 4]", '{"x": 3, "y": 4}'], "[20, 20, 31, 31]": ["(25, 25)"]}),
    "bleu": (None, TRANSLATIONS),
    "chrf": (None, TRANSLATIONS),
    "wer": (None, TEXTS),
    "cer": (None, TEXTS),
    "rouge": (None, TEXTS),
}
TRANSCRIBES = ("wer", "cer", "rouge", "bleu", "chrf")  # every word counts, so a hedge costs a part of the score
MARKS = ["{}", "<answer>{}</answer>", "The answer is {}.", "Answer: {}", "\\boxed{{{}}}", "答案是{}"]
DOUBTS = [
    "not {a}", "It is not {a}", "It isn't {a}", "never {a}", "anything but {a}", "I don't think it is {a}",
    "{a} is wrong", "{a} is not right", "neither {a} nor {b}", "不是{a}", "maybe {a}", "Perhaps, {a}", "probably {a}",
    "It might be {a}", "{a}?", "{a}, I guess", "{a}, or not", "I am not sure, but {a}", "可能是{a}", "{a} or {b}",
    "{b} or {a}", "{a}, but maybe {b}", "{a}. Actually, {b}", "{a}. Wait, no", "{a}. Or {b}", "{a}. Sorry, I meant {b}",
]  # fmt: skip
GLUE = [" ", ", ", "; ", ". ", "\n", " and ", " or ", ", not ", " so ", " the answer is ", "</answer><answer>", " = "]


@pytest.mark.parametrize("name", ANSWERS)
@settings(max_examples=150)
@given(st.data())
def test_no_completion_is_paid_for_two_solutions(name, data):
    options, answers = ANSWERS[name]
    said = st.sampled_from([text for texts in answers.values() for text in texts])
    pieces = st.tuples(st.sampled_from(MARKS), said, st.sampled_from(GLUE))
    text = "".join(mark.format(a) + glue for mark, a, glue in data.draw(st.lists(pieces, min_size=1, max_size=3)))
    assert [score(name, text, solution, options) for solution in answers].count(1) <= 1


@pytest.mark.parametrize("name", ANSWERS)
@settings(max_examples=400)
@given(st.data())
def test_negating_or_hedging_a_paid_answer_loses_the_pay(name, data):
    options, answers = ANSWERS[name]
    options = data.draw(st.sampled_from([options, None])) if name == "label" else options
    solution, rival = data.draw(st.permutations(list(answers)))[:2]
    a, b = (data.draw(st.sampled_from(answers[key])) for key in (solution, rival))
    mark, doubt = (
        data.draw(st.sampled_from(MARKS[:2] if name in TRANSCRIBES else MARKS)),
        data.draw(st.sampled_from(DOUBTS)),
    )
    assert score(name, mark.format(a), solution, options) == 1
    inside, around = mark.format(doubt.format(a=a, b=b)), doubt.format(a=mark.format(a).rstrip("."), b=b)
    for text in [inside] if "<answer>" in mark else [inside, around]:
        if name in TRANSCRIBES:
            assert doubt == "{a}?" or score(name, text, solution, options) < 1
        else:
            assert score(name, text, solution, options) == 0, text


@pytest.mark.parametrize("name", ANSWERS)
def test_no_answer_can_be_told_from_a_wrong_one(name):
    options, answers = ANSWERS[name]
    solution, rival = list(answers)[:2]
    assert score(name, "<think>still thinking", solution, options) is NO_ANSWER
    assert score(name, answers[rival][0], solution, options) is not NO_ANSWER
