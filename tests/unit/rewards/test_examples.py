"""Worked examples of each built-in reward, and the traps of published reward code."""

# ruff: noqa: RUF001

import pytest

from swift_omni_grpo import reward, rewards
from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.rewards import check_setup, lookup, omni_format, probe_answers

OPTIONS = ["A. a cat", "B. A dog barking", "C. guitar", "D. electric guitar"]


def score(name, completion, solution, **columns):
    row = {"solution": solution, **columns}
    return lookup(name).score([completion], {key: [value] for key, value in row.items()})[0]


def examples(*groups):
    """Each group is a solution, a score, and the completions that earn it."""
    cases = [(text, solution, expected) for solution, expected, texts in groups for text in texts]
    return pytest.mark.parametrize(("completion", "solution", "expected"), cases)


@examples(
    ("B", 1, ["Option A is wrong. The answer is B.", "A is wrong, B. is right", "It is B", "Not A. B.", "B, not A",
              "Option A is tempting, but the answer is option B", "Weighing A. against C. gives \\boxed{B}", "Ⓑ",
              "【B】", "（Ｂ）", "B选项", "正确答案应该是B", "我选B", "**Answer:** B", "\\(B\\)", "B</answer>",
              "<answer>B</answer><think>A?</think>", "<context>A. cat</context>B", "The answer is B. " + "So. " * 900]),
    ("B", 1, ["The answer is B. A is a cat.", "Answer: 'B'", "From the sound, B", "Option B", "The best option is B"]),
    ("A", 0, ["B. Option A is a cat."]),
    ("A", 1, ["A选项", "A is correct", "答案：A", "选项B错误，选A"]),
    ("B", 0, ["The answer is not B.", "不是B", "B, or perhaps C", "B (or C)", "B或C", "It is B or C",
              "\\boxed{A} \\boxed{B}", "<context>The answer is B</context>", "<thinking>B</thinking>",
              "<answer>A</answer><think>No.</think><answer>B</answer>", "Option B or option C"]),
    ("-1", 0, ["1"]),
    ("C major", 1, ["c major."]),
    ("C major", 0, ["C minor", "C"]),
    (["B"], 1, ["B"]),
)  # fmt: skip
def test_choice(completion, solution, expected):
    assert score("omni_choice", completion, solution) == expected


@examples(
    ("B", 1, ["a dog barking", "A Dog Barking.", "The answer is A dog barking", "I hear a dog barking, not a cat",
              "B. A dog barking", "B, since there is no guitar"]),
    ("A", 0, ["A dog barking", "The answer is A dog barking", "A. a dog barking", "a cat or a dog barking"]),
    ("B", 0, ["A. a dog barking", "a cat or a dog barking", "not a dog barking", "<think>a dog barking</think>"]),
    ("D", 1, ["electric guitar", "It is an electric guitar."]),
    ("C", 0, ["electric guitar", "guitars"]),
    ("electric guitar", 1, ["D", "(d)"]),
)  # fmt: skip
def test_choice_by_the_text_of_an_option(completion, solution, expected):
    bare = [option[3:] for option in OPTIONS]
    for options in (OPTIONS, bare, dict(zip("ABCD", bare, strict=True)), "\n".join(OPTIONS)):
        assert score("omni_choice", completion, solution, options=options) == expected
    inline = "<audio>What is it? (A) a cat (B) A dog barking (C) guitar (D) electric guitar. Reply with one letter."
    for prompt in ("What is it?\n" + "\n".join(OPTIONS) + "\nThink.", inline, [{"type": "text", "text": inline}]):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        assert score("omni_choice", completion, solution, options=None, messages=messages) == expected


def test_options_that_look_like_letters_or_numbers_or_are_chinese():
    assert score("omni_choice", "B. C major", "B", options=["D minor", "C major", "A minor"]) == 1
    assert score("omni_choice", "A. C", "A", options=["C", "A", "B"]) == 1
    assert score("omni_choice", "C#", "A", options=["C#", "D", "E"]) == 1
    assert score("omni_choice", "G", "B", options=["F", "G"]) == 1
    assert score("omni_choice", "There are 2.5 beats", "C", options=[2, 5, 2.5]) == 1
    messages = [{"role": "user", "content": "这是什么声音？A、猫叫 B、狗叫"}]
    assert score("omni_choice", "我听到了狗叫。", "B", messages=messages) == 1


def test_a_completion_cannot_supply_the_options():
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "A. cat\nB. dog"}]
    assert score("omni_choice", "dog", "B", messages=messages) == 0


@examples(
    ("A,C", 1, ["A,C", "C, A", "AC", "a, c", "A C", "A and C", "Ａ、Ｃ", "答案是A和C", "['A', 'C']", "(A) (C)", "A,C,A",
                "**A**, **C**", "A. cat\nC. dog", "The answers are A and C.", "\\boxed{A}, \\boxed{C}",
                "The answer is A. cat and C. dog", "Answer:\nA. cat\nC. dog", "A and C, not B"]),
    ("<answer>A,C</answer>", 2 / 3, ["A", "A, A, A", "ABCD"]),
    (["A", "C"], 0.5, ["A,B"]),
    ("AC", 0, ["B", "A or C", "", "A dog", "<answer>A</answer><answer>C</answer>", "<think>A,C</think>"]),
    ("happy, surprised", 1, ["Surprised and happy."]),
    ("T恤, vitamin C", 0.5, ["T恤, C"]),
    (["开心", "惊讶"], 0.5, ["开心、生气"]),
)  # fmt: skip
def test_multi_choice(completion, solution, expected):
    assert score("omni_multi_choice", completion, solution) == pytest.approx(expected)


def test_multi_choice_by_the_text_of_options():
    assert score("omni_multi_choice", "a cat and electric guitar", "A,D", options=OPTIONS) == 1


@examples(
    ("happy", 1, ["Happy.", "**happy**", "[HAPPY]", "ｈａｐｐｙ", "The emotion is happy.", "Label: happy",
                  "\\boxed{\\text{happy}}", "She smiles. The answer is happy. That is all."]),
    ("happy", 0, ["unhappy", "not happy", "happy or sad", "happy, sad", "sad", "<think>happy</think>sad",
                  "The answer is happy. Or sad.", "The answer is happy. The answer is sad."]),
    ("<think>She smiles.</think><answer>开心</answer>", 1, ["开心。", "情绪是：开心", "答案是「开心」"]),
    ("dog_bark", 1, ["Dog bark", "dog-bark"]),
    (["angry", "anger"], 1, ["anger"]),
    ("C#", 0, ["C"]),
    ("👍", 0, ["👎"]),
    (3, 1, ["3"]),
)  # fmt: skip
def test_label(completion, solution, expected):
    assert score("omni_label", completion, solution) == expected


def test_with_the_labels_known_a_sentence_may_name_one():
    texts = ["She seems happy today", "happy rather than sad", "She is happy or sad", "She is not happy"]
    assert [score("omni_label", text, "happy", options=["happy", "sad"]) for text in texts] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("text", "verdict"),
    [(text, True) for text in ["Yes", "**yes**", "Yes, it barks.", "Yes it does", "ＹＥＳ", "True",
                               "The answer is yes.", "是", "是的，有狗叫。", "对", "答案：是", "答案是是", "Yes. Yes."]]
    + [(text, False) for text in ["No.", "No, it does not", "No it isn't", "false", "Not true", "I would say no", "否",
                                  "不是", "不对。", "没有", "答案是否", "<think>Yes?</think>No"]]
    + [(text, None) for text in ["", "I do not know", "eyes", "Nobody", "No idea", "not yes", "是不是", "<think>yes"]],
)  # fmt: skip
def test_yes_no(text, verdict):
    for yes, no in [("Yes", "No"), (True, False), (1, 0), ("<answer>是</answer>", "<answer>否</answer>")]:
        assert (score("omni_yes_no", text, yes), score("omni_yes_no", text, no)) == (verdict is True, verdict is False)


@examples(
    (1234.5, 1, ["1234.5", "1,234.50", "$1,234.504", "１２３４．５", "1.2345e3", "1.2345 \\times 10^{3}", "1.2345×10³",
                 "\\boxed{1{,}234.5}", "一千二百三十四点五", "**1234.5** m²", "Of 2 tries, the answer is 1234.5."]),
    ("<answer>3</answer>", 1, ["3.0", "three", "There are three dogs.", "3 dogs in one room", "一共有三只狗", "共3个",
                               "1 + 2 = 3", "3, I repeat: 3", "3, not 4", "3^\\circ", "\\$3",
                               "three of them", "The answer is 3, since 1 left."]),
    (3, 0, ["3.01", "-3", "13", "3 or 4", "3 or four", "3-4", "3, 4", "三或四", "not 3", "x=4 or x=3", "3^2", "3²",
            "MP3", "\\sqrt{3}", "3/0", "3 million", "3万", "The answer is 3. Or 4.", "<think>3</think>", "nan",
            "9" * 5000]),
    (-0.5, 1, ["-.5", "−0.5", "-1/2", "-\\frac{1}{2}", "\\dfrac{-1}{2}", "负零点五", "-50%"]),
    ("50%", 1, ["50%", "50", "0.5", "50 percent", "百分之五十", "50\\%", "½", "二分之一"]),
    ("50%", 0, ["0.5%"]),
    (15000, 1, ["1.5万", "一万五", "一万五千", "fifteen thousand", "15 thousand"]),
    (105, 1, ["一百零五", "one hundred and five", "1:45"]),
    (21, 1, ["twenty-one", "二十一", "21千克", "二十一千克"]),
    (1.5, 1, ["1½", "1 1/2"]),
    (2.68, 1, ["2.675"]),
    (0.004, 0, ["0", "0.001"]),
    (1e-05, 1, ["0.00001"]),
    (0, 1, ["0", "zero", "零", "-0.001"]),
)  # fmt: skip
def test_number(completion, solution, expected):
    assert score("omni_number", completion, solution) == expected


@examples(
    (200, 0.9, ["180", "220 metres"]),
    (-10, 0.8, ["-12"]),
    (200, 0, ["400", "1e999", "-200", "180 or 220", "many"]),
    (0, 1, ["0.0"]),
    (0, 0, ["0.1"]),
)
def test_relative_error(completion, solution, expected):
    assert score("omni_relative_error", completion, solution) == pytest.approx(expected)


@examples(
    ("\\frac{1}{2}", 1, ["0.5", "1/2", "$\\dfrac{2}{4}$", "So \\boxed{2^{-1}}.", "答案是二分之一", "x = 0.5", "**1/2**",
                         "The answer is \\(\\frac12\\).", "５０％"]),
    ("\\frac{1}{2}", 0, ["1/3", "1/3 or 1/2", "\\boxed{1/3} or \\boxed{1/2}", "$1/3$ or $1/2$", "It is not 1/2",
                         "It might be 3 but could be 0.5", "<think>\\boxed{1/2}</think>", "}{", "1/3} \\boxed{1/2"]),
    ("<answer>(x+1)^2</answer>", 1, ["x^2+2x+1", "x² + 2x + 1", "x**2 + 2*x + 1"]),
    ("Simplifying gives $\\boxed{2\\sqrt{3}}$.", 1, ["\\sqrt{12}", "2√3", "sqrt(12)", "√12"]),
    ("\\{1, 2\\}", 1, ["2, 1", "1 or 2", "\\boxed{1} and \\boxed{2}"]),
    ("[0, \\infty)", 0, ["(0, ∞)"]),
    (1.5, 1, ["1½"]),
    (7, 0, ["3 4"]),
    ("2\\pi", 1, ["2π"]),
    (1200, 1, ["1,200", "1200 apples", "一千二百"]),
    ("\\text{Monday}", 1, ["monday"]),
)  # fmt: skip
def test_math(completion, solution, expected):
    assert score("omni_math", completion, solution) == expected


@examples(
    ("The cat didn't sit.", 1, ["the cat didn’t sit", "<answer>THE CAT, didn't sit!</answer>"]),
    ("the cat sat down", 0.75, ["the dog sat down", "the cat sat", "the fat cat sat down"]),
    ("the cat sat down", 0, ["", "the cat sat down " * 3, "<answer>the cat</answer><answer>sat down</answer>"]),
    (["1,000 miles", "a thousand miles"], 1, ["1000 miles", "A thousand miles"]),
    ("नमस्ते दुनिया", 0.5, ["नमस्ते"]),
)
def test_wer(completion, solution, expected):
    assert score("omni_wer", completion, solution) == pytest.approx(expected)


@examples(("hello world", 10 / 11, ["Hello, worle!"]), ("今天天气好", 0.8, ["今天 天汽 好。"]), ("ab", 0, ["wxyz"]))
def test_cer(completion, solution, expected):
    assert score("omni_cer", completion, solution) == pytest.approx(expected)


@examples(
    ("police killed the gunman", 0.75, ["police kill the gunman"]),
    ("police killed the gunman", 0.5, ["the gunman kill police"]),
    ("a dog barks", 2 / 3, ["a dog barks a dog barks"]),
    ("一只狗在叫", 0.8, ["一只猫在叫。"]),
    ("a dog barks", 0, ["", "silence", "<think>a dog barks</think>"]),
)
def test_rouge(completion, solution, expected):
    assert score("omni_rouge", completion, solution) == pytest.approx(expected)


@examples(
    ([60, 90], 1, ["60 to 90", "[60.0, 90.0]", "60-90", "60s – 90s", "1:00 - 1:30", "00:01:00.000 --> 00:01:30.000",
                   "00:01:00,000 --> 00:01:30,000", "between 60 and 90 seconds", "1 min to 1 min 30 s", "1m-1m30s",
                   "1 to 1.5 minutes", '{"start_time": 60, "end_time": 90}', "It starts at 60 s and ends at 90 s.",
                   "从第60秒到第90秒", "1分至1分30秒", "六十秒到九十秒", "６０～９０秒",
                   "The 2 dogs bark from **60** to **90**.",
                   "<60> - <90>", "60,90", "60s 90s", "1) 60-90", "[60, 80]; [70, 90]"]),
    ("<answer>[10, 20]</answer>", 1 / 3, ["15 to 25"]),
    ([[0, 10], [20, 30]], 0.5, ["0 to 10"]),
    ("[0, 10]; [20, 30]", 2 / 3, ["0 to 30"]),
    (["0:10", "0:20"], 1, ["10 to 20"]),
    ({"end": 20, "start": 10}, 1, ["10 to 20"]),
    ([5, 5], 1, ["5 to 5"]),
    ([10, 20], 0, ["20 to 10", "30 to 40", "15", "", "10 to 20 or 30 to 40", "5 or 10 to 20", "<think>10 to 20</think>",
                   "<answer>10 to 20</answer><answer>30 to 40</answer>", "10 to 20 or 30"]),
)  # fmt: skip
def test_temporal_iou(completion, solution, expected):
    assert score("omni_temporal_iou", completion, solution) == pytest.approx(expected)


def test_time_r1_weighs_the_iou_by_absolute_errors():
    for text in ("15 to 25", "5 to 15"):
        assert score("omni_temporal_iou_r1", text, [10, 20], duration=50) == pytest.approx(1 / 3 * 0.9 * 0.9)
    assert score("omni_temporal_iou_r1", "0 to 999", [100, 110], duration="10") == 0  # two negative factors
    for duration in (None, 0, -3, float("nan"), "long"):
        with pytest.raises(DataError, match="duration"):
            score("omni_temporal_iou_r1", "1 to 2", [1, 2], duration=duration)


@examples(
    ("think,answer", 1, ["<think>a</think><answer>B</answer>", " <think>\na\n</think>\n\n<answer> B </answer>\n",
                         "a</think><answer>B</answer>", "<think>\n<think>a</think><answer>B</answer>",
                         "<think>\n\n</think>\n\n<think>a</think><answer>B</answer>"]),
    ("think,answer", 0, ["", "B", "<answer>B</answer>", "<think>a</think>B", "<think>a</think><answer>B",
                         "<think> </think><answer>B</answer>", "<think>a</think><answer></answer>",
                         "</think><answer>B</answer>", "<answer>B</answer><think>a</think>",
                         "So <think>a</think><answer>B</answer>", "<think>a</think>so<answer>B</answer>",
                         "<think>a</think><answer>B</answer>.", "<think>a</think>" + "<answer>B</answer>" * 2,
                         "<think><answer>A</answer></think><answer>B</answer>"]),
    ("answer", 1, ["<answer>B</answer>", "<think>\n\n</think>\n\n<answer>B</answer>"]),
    ("answer", 0, ["<think>a</think><answer>B</answer>", "<answer><think>a</think>B</answer>"]),
    ("context, think, answer", 1, ["<context>c</context><think>a</think><answer>B</answer>"]),
    ("context, think, answer", 0, ["<think>a</think><answer>B</answer>"]),
)  # fmt: skip
def test_format(completion, solution, expected, monkeypatch):
    monkeypatch.setenv("OMNI_GRPO_FORMAT_TAGS", solution)
    assert omni_format(completion) == expected


@pytest.mark.parametrize("tags", ["", "<think>,<answer>", "think,,answer", "think answer", "answer,answer"])
def test_unusable_format_tags_are_refused(tags, monkeypatch):
    monkeypatch.setenv("OMNI_GRPO_FORMAT_TAGS", tags)
    with pytest.raises(ConfigError, match="OMNI_GRPO_FORMAT_TAGS"):
        check_setup("omni_format")
    check_setup("omni_choice")


def test_trap_the_task_type_of_a_batchs_first_row():
    rows = [
        ("multiple choice", "guitar", "C", 1), ("numerical", "3.0", 3, 1), ("regression", "9", 10, 0.9),
        ("OCR", "a b c x", "a b c d", 0.75), ("free-form", "a b", "a c", 0.5), ("judge", "Yes.", "yes", 1),
        ("emer_ov_mc", "A,B", "A,C", 0.5), ("temporal retrieval", "[0, 5]", "[0, 10]", 0.5), ("counting", "two", 2, 1),
        ("Multiple_Choice", "A", "B", 0), ("omni_cer", "abcx", "abcd", 0.75), ("label", "Sad", "sad", 1),
    ]  # fmt: skip
    types, completions, solutions, expected = map(list, zip(*rows, strict=True))
    columns = {"problem_type": types, "solution": solutions, "options": [OPTIONS] + [None] * (len(rows) - 1)}
    assert lookup("omni_auto").score(completions, columns) == pytest.approx(expected)


def test_trap_a_repeated_span_scoring_2():
    assert score("omni_temporal_iou", "[10, 20]; [10, 20]", [10, 20]) == 1
    assert score("omni_temporal_iou", "[10, 15]; " * 9, [10, 20]) == score("omni_temporal_iou", "[10, 15]", [10, 20])


@pytest.mark.parametrize(
    "text",
    ["yes no", "Yes and no", "No, yes", "yes/no", "Yes, but no one knows", "true or false", "是或否", "是，也不是"],
)
def test_trap_both_yes_and_no(text):
    assert score("omni_yes_no", text, "yes") == score("omni_yes_no", text, "no") == 0


def test_trap_word_error_rate_on_chinese():
    assert score("omni_wer", "今天天汽很好。", "今天天气很好") == pytest.approx(5 / 6)
    assert score("omni_wer", "今天 天气 很 好", "今天天气很好") == 1
    assert score("omni_wer", "我用Jython写", "我用 Python 写") == 0.75


def test_auto_routes_to_a_users_reward_with_its_columns():
    @reward
    def weighed(completion, weight):
        return weight

    assert score("omni_auto", "x", "y", problem_type="weighed", weight=0.25) == 0.25
    assert lookup("omni_auto").score(["A"], {"solution": ["A"], "problem_type": ["choice"], "completion": ["B"]}) == [1]


@pytest.mark.parametrize("kind", ["essay", None, "omni_auto", "omni_judge"])
def test_auto_names_a_type_that_it_cannot_route_and_its_row(kind):
    with pytest.raises(DataError, match=f"problem_type {kind!r}") as raised:
        lookup("omni_auto").score(["A", "A"], {"problem_type": ["choice", kind], "solution": ["A", "A"]})
    assert raised.value.omni_row_index == 1


ACCURACY = [name for name in rewards.__all__ if probe_answers(name, {}) and name != "omni_auto"]


@pytest.mark.parametrize("name", ACCURACY)
@pytest.mark.parametrize("solution", [None, "", "<answer> </answer>", [], [None], float("nan")])
def test_an_empty_solution_is_an_error_whatever_the_completion(name, solution):
    for completion in ("", probe_answers(name, {"solution": solution})[0]):
        with pytest.raises(DataError, match=f"{name} cannot score against the solution"):
            score(name, completion, solution, duration=10)


@pytest.mark.parametrize(
    ("name", "solution"),
    [("omni_number", "many"), ("omni_yes_no", "B"), ("omni_temporal_iou", [9, 2]), ("omni_temporal_iou", 5)],
)
def test_a_solution_of_another_kind_is_an_error(name, solution):
    with pytest.raises(DataError, match="cannot score against the solution"):
        score(name, "1", solution)


def test_only_accuracy_rewards_have_probes():
    assert len(ACCURACY) == 16
    assert [probe_answers(name, {"solution": "A"}) for name in ("omni_format", "omni_judge", "mine")] == [None] * 3
    assert probe_answers("omni_auto", {"solution": 0, "problem_type": "judge"})[0] == "<answer>no</answer>"
