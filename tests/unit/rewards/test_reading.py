"""Quantities, signs, punctuation and pleasantries are read as a person reads them."""

# ruff: noqa: RUF001

import itertools
import random
from decimal import Decimal

import pytest

from swift_omni_grpo.rewards import (
    lookup,
    omni_choice,
    omni_label,
    omni_math,
    omni_number,
    omni_relative_error,
    omni_yes_no,
)

DASHES = "-‐‑‒–—―−﹣－➖"
# Each group: a solution, the completions that earn 1, and those that earn 0.
QUANTITIES = [
    (3, ["about 3", "≈3", "大约3个", "3个左右", "The minimum is 3", "最大值是3", "3 min", "3 months", "+3",
         "3 with ease", "3 paths", "Count - 3"],
        [*(f"{dash}3" for dash in DASHES), *(f"{dash} 3" for dash in DASHES), "3 trillion", "3 zillion", "3 millions",
         "3 dozen", "3bn", "3M", "3 lakh", "3万米", "3万亿", "3十亿", "minimum 3", "a maximum of three",
         "3 dogs minimum", "3 max",
         "min. 3", "upwards of 3", "exceeds 3", "within 3", "3 plus", "3 and above", "3ish", "3 ≤", "\\geq 3",
         "three quarters", "3 tenths", "three twentieths", "three point five", "3‰", "万分之三", "三成", "三个半",
         "3个多", "3米多", "3以内", "起码3个", "低于3", "将近3", "最低3", "三四个", "两三个", "根号3",
         "3的平方", "negative three", "3 at the most", "minimum: 3", "3 mil", "3兆", "double 3",
         "3 x 3", "3 * 3", "3 times 3"]),
    (-3, [*(f"{dash}3" for dash in DASHES), "− 3", "It is –3.", "minus three", "零下三度", "-$3", "$-3"], ["3", "2-3"]),
    (2, [], ["two thirds", "two-thirds", "2 fifths", "two and a half", "三分之二"]),
    ("2/3", ["two thirds", "Two-thirds of them", "0.667", "三分之二"], ["a third", "0.6"]),
    (0.5, ["half", "a half", "one half", "一半", "50%", "zero point five"], ["0.5%", "an hour and a half", "0.54"]),
    (2.5, ["two and a half", "二又二分之一", "two point five", "2 1/2"], []),
    (20, ["二十个"], ["二十多个", "20余人", "二十几", "二十来个", "二十出头", "twenty-odd", "twenty something"]),
    (10, ["十个"], ["十几个", "几十个", "数十个"]),
    (34, ["三十四"], ["三四个"]),
    (3 * 10**12, ["3 trillion", "three trillion", "3万亿", "三万亿"], ["3 billion"]),
    (300000, ["3 hundred thousand", "300k", "30万", "3 lakh"], []),
    (12, ["a dozen", "one dozen"], ["half a dozen"]),
    ("5 kg", ["5", "5kg", "5 KG", "5000 g", "five kilograms", "五公斤", "10斤", "5 kg in total", "5\\,\\text{kg}"],
             ["5 g", "5 m", "5克", "5 lbs", "5 apples", "5000", "5 kg/s", "5 kg, 5 g", "5%", "**5** g", "5 (g)",
              "5 in grams", "5个", "\\boxed{5} g", "$\\boxed{5}\\,\\text{g}$.", "\\boxed{5}克。"]),
    ("5 m", ["\\boxed{5} m", "\\boxed{500} cm.", "\\boxed{5} indeed", "\\boxed{5}\nA", "\\boxed{5} as shown"], []),
    ("36 km/h", ["10 m/s", "36 kilometres per hour", "36公里每小时", "36 kph", "10 m s^-1"], ["36 mph", "36 km"]),
    ("2 m²", ["2 square meters", "2平方米", "20000 cm^2", "2 m2"], ["2 m", "2 m³", "200 cm²"]),
    ("100 °C", ["212°F", "100℃", "100 degrees", "100摄氏度", "100 degrees Celsius", "373.15 kelvin"], ["100 °F"]),
    ("90 s", ["1.5 minutes", "1:30", "90秒", "90 secs"], ["90 ms", "90 mins", "90分钟"]),
    ("1 hour", ["60 min", "一小时", "1个小时"], ["1 day"]),
    ("5 mW", ["0.005 W"], ["5 MW"]),
    ("2 kHz", ["2000 hz", "2千赫"], ["2 Hz"]),
    ("6 dB", ["6 decibels", "6分贝"], ["6 Hz", "6 octaves"]),
    ("$5", ["5 dollars", "500 cents", "5美元", "5", "\\$5"], ["€5", "5元", "5 cents"]),
    ("3 dogs", ["3", "3 cats and dogs", "三只", "三只狗", "3 dog", "3 puppies", "3 animals", "three big Dogs",
                "3 altogether", "Of the dogs, 3 bark", "3 seems right", "3 are barking at cats", "\\boxed{3} dogs."],
               ["3 kg", "3 cats", "three black cats", "3 sheep", "There are 3 cats in the yard", "\\boxed{3} cats."]),
    ("4 black women", ["4 women", "4 people"], ["4 men", "4 black cars"]),
    ("1 apple", ["one", "1 red apple", "1 remaining", "1 only", "1 is visible"], ["1 pear", "one orange"]),
    ("3 times", ["3 barks"], []),
    ("三只狗", ["3只小狗", "有三只在叫", "三只动物", "3 dogs"], ["三只猫", "有3只小鸟在叫"]),
    (0.054, ["5.4%", "0.0541", "百分之五点四"], ["4.5%", "0.05", "5%", "0.054%"]),
    ("5.4%", ["0.054", "5.4", "5.4 percent"], ["0.05", "5.4 kg"]),
    ("3.1416", ["3.14159"], ["3.14", "3.1415"]),
    ("2.500", ["2.5"], ["2.504"]),
    (0.1 + 0.2, ["0.3"], ["0.301"]),
]  # fmt: skip


@pytest.mark.parametrize(("solution", "right", "wrong"), QUANTITIES, ids=[str(group[0]) for group in QUANTITIES])
def test_a_quantity_is_its_sign_magnitude_and_unit(solution, right, wrong):
    assert [text for text in right if omni_number(text, solution) != 1] == []
    assert [text for text in wrong if omni_number(text, solution) != 0] == []


EXPRESSIONS = [
    ("5 kg", ["5", "5kg", "5 kilograms", "五公斤", "5\\text{ kg}"],
             ["5 g", "5g", "5米", "x = 5 m", "\\frac{10}{2}\\,\\mathrm{g}", "It weighs 5 grams in total.",
              "\\boxed{5} g", "$\\boxed{\\frac{10}{2}}\\text{ g}$"]),
    ("4\\pi\\text{ cm}^2", ["4\\pi", "4π\\text{ cm}^{2}", "4\\pi\\text{ square units}"],
                            ["4\\pi\\text{ cm}^3", "4\\pi m^2"]),
    ("5", ["5 kg", "5\\text{ ways}"], ["5\\text{ million}", "5\\text{ or more}", "5 or more"]),
    ("3 dogs", ["3", "3 puppies"], ["3 cats", "3\\text{ cats}"]),
    ("2gh", ["2hg", "2 h g"], ["2g"]),
    ("3mn", ["3nm"], []),
    ("2ab", ["2ba", "2 b a"], ["2"]),
    ("a^2 + 2bc", ["2cb + a^2"], ["a^2 + 2"]),
    ("2s + 3t", ["3t + 2s", "s + s + 3 t"], ["2s + 3", "2s + 3h"]),
    ("\\sin t", ["\\sin(t)"], ["\\sin s"]),
    ("\\frac{3}{a^2}", ["3a^{-2}"], []),
    ("a, t", ["t, a"], ["a"]),
    ("x^2", ["x x", "x \\cdot x", "y = x^2"], ["x^2t"]),
]  # fmt: skip


@pytest.mark.parametrize(("solution", "right", "wrong"), EXPRESSIONS, ids=[group[0] for group in EXPRESSIONS])
def test_what_closes_an_expression_is_not_dropped_unread(solution, right, wrong):
    assert [text for text in right if omni_math(text, solution) != 1] == []
    assert [text for text in wrong if omni_math(text, solution) != 0] == []


def test_the_relative_error_is_taken_in_the_solutions_unit():
    assert [omni_relative_error(text, "2 km") for text in ("1800 m", "2 kg")] == [pytest.approx(0.9), 0]


def test_a_converted_value_is_paid_and_a_swapped_unit_is_not():
    rng = random.Random(0)
    families = [
        {"mm": 1, "cm": 10, "米": 1000, "km": 10**6},
        {"mg": 1, "grams": 1000, "kg": 10**6},
        {"ms": 1, "秒": 1000},
    ]
    for _ in range(200):
        family, other = rng.sample(families, 2)
        (unit, size), (target, target_size) = rng.sample(sorted(family.items()), 2)
        value = Decimal(rng.randint(1, 99999)) / 1000 * rng.choice([1, -1])
        gold, same = f"{value:f} {target}", value * target_size / size
        texts = [f"{same:f} {unit}", f"{-same:f} {unit}", f"{value:f} {unit}", f"{value:f} {rng.choice(sorted(other))}"]
        assert [omni_number(text, gold) for text in texts] == [1, 0, 0, 0], gold


def test_no_word_after_a_number_makes_pint_raise():
    rng = random.Random(0)
    words = [
        "°C",
        "°F",
        "°",
        "dB",
        "kelvin",
        "m",
        "s",
        "nan",
        "e",
        "dimensionless",
        "cats",
        "pH",
        "Np",
        "元",
        "dBm",
        "in",
    ]
    for _ in range(400):
        ours, theirs = (
            rng.choice(["/", "·", " per ", "^2/", "^-1·"]).join(rng.choices(words, k=rng.randint(1, 2))) for _ in "ab"
        )
        assert omni_number(f"1e999 {ours}", f"3 {theirs}") == 0


SIMILAR = [
    ["1/2", "12", "1.2", "1-2", "1:2", "-12", "1, 2", "12%", "$12", "1*2"], ["<18", ">18", "18", "18+", "≤18", "≥18"],
    ["O+", "O-"], ["C++", "C#", "Go"], ["x+y", "x-y", "x*y", "x/y", "xy"], ["its", "it's"], ["a_b", "a b", "ab"],
    ["Let's eat, Grandma", "Let's eat Grandma"], ["Really.", "Really?", "Really!"], ["US", "us"], ["5 mW", "5 MW"],
    ["你好。", "你好？"], ["*", "+", "-", "/"], ["0.5", "5", "0.05", "-0.5"], ["(1, 2)", "[1, 2]", "(1, -2)"],
]  # fmt: skip


@pytest.mark.parametrize("options", SIMILAR, ids=lambda options: options[0])
def test_options_that_differ_only_in_punctuation_or_case_stay_different(options):
    lettered = list(zip("ABCDEFGHIJ", options, strict=False))
    for (letter, text), (gold, gold_text) in itertools.product(lettered, repeat=2):
        for said in (letter, f"<answer>{text}</answer>", f"{letter}. {text}"):
            assert omni_choice(said, gold, options) == (letter == gold), (said, gold)
        assert omni_label(text, gold_text, options) == (letter == gold), (text, gold)


@pytest.mark.parametrize(
    ("one", "other"),
    [("<18", ">18"), ("18", "18+"), ("1/2", "12"), ("1-2", "1/2"), ("1.2", "1 2"), ("O+", "O-"), ("O-", "O"),
     ("5", "5%"), ("–1", "1"), (".5", "5"), ("C++", "C"), ("x+y", "x=y"), ("€5", "£5"), ("2*3", "23"),
     ("कम", "कमी"), ("ສະບາຍດີ", "ສະບາຍດຸ")],
)  # fmt: skip
def test_a_sign_is_part_of_a_label_even_if_no_option_has_the_other(one, other):
    for said, gold in ((one, other), (other, one)):
        for options in (None, [gold, "something else"]):
            assert (omni_label(gold, gold, options), omni_label(said, gold, options)) == (1, 0), (said, options)


def test_labels_may_outrun_the_alphabet():
    labels = ["guitar", *(f"noise {number}" for number in range(40)), "electric guitar"]
    for said, gold in itertools.product(("guitar", "electric guitar"), repeat=2):
        assert omni_label(f"I hear the {said}", gold, labels) == (said == gold)


def test_letters_in_an_options_text_are_not_its_label():
    messages = [{"role": "user", "content": "Which?\nA. It is B.\nB. It is A.\nC. It is C.\nD. It is B. too\n"}]
    assert [omni_choice(f"It is {letter}.", "B", messages=messages) for letter in "ABC"] == [1, 0, 0]
    assert [omni_choice(text, "C", ["c", "b", "a"]) for text in "aCcA"] == [1, 1, 0, 0]
    assert [omni_choice(text, "C", ["A.", "F.", "B."]) for text in ("B", "C", "C. B.")] == [0, 1, 1]


ANSWERS = [
    ("choice", "B", "B", "C"), ("choice", "a dog", "B", "a cat"), ("multi_choice", "A, B", "A,B", "C"),
    ("label", "a dog", "a dog", "a cat"), ("yes_no", "No", "no", "yes"), ("yes_no", "Yes", "yes", "no"),
    ("number", "3", 3, "four"), ("temporal_iou", "2 to 7", [2, 7], "8 to 9"),
    ("point", "[2, 7]", [0, 0, 9, 9], "[1, 1]"),
]  # fmt: skip
PLEASANTRIES = [
    ". If you have any other questions, feel free to ask.", ". Let me know if you need anything else!",
    "\n\nWould you like me to explain why?", ". Hope this helps! 😊", ", hope that helps", ". Does that make sense?",
    ". Is there anything else I can help you with?", ". Please don't hesitate to ask if anything is unclear.",
    ". If you want, I can also describe the scene. Have a great day!", "。如果您还有其他问题，欢迎随时提问。",
    "，希望对你有帮助！", "。还有什么可以帮您的吗？", "。需要我进一步解释吗？",
]  # fmt: skip
DOUBTS = [
    ". Let me know if it is {} instead.", ". If you want, I can say {}.", ". Would you like {}?",
    ". Hope this helps, or {}",
    ". I hope this helps, but I am not sure.", ". Let me know if I am wrong.", ". Thanks, that was a guess.",
    ". If you count differently, it changes.", "。如果你需要，也可以是{}。", "。希望有帮助，但我不确定。",
]  # fmt: skip


@pytest.mark.parametrize(("name", "answer", "solution", "rival"), ANSWERS)
@pytest.mark.parametrize("mark", ["{}", "The answer is {}", "答案是{}", "\\boxed{{{}}}"])
def test_a_pleasantry_keeps_the_pay_and_a_doubt_in_its_form_loses_it(name, answer, solution, rival, mark):
    def score(closing):
        row = {"solution": [solution], "options": [["a cat", "a dog", "rain"]]}
        return lookup(f"omni_{name}").score([mark.format(answer) + closing.format(rival)], row)[0]

    assert [closing for closing in PLEASANTRIES if score(closing) != 1] == []
    assert [closing for closing in DOUBTS if score(closing) != 0] == []


@pytest.mark.parametrize(
    ("text", "verdict"),
    [(text, "no") for text in ["No, but there is a cat.", "No. However, a cat is there.", "没有，但是有一只猫。",
                               "The answer is no. But there is a cat.", "不是，不过很像。", "No—it is a cat"]]
    + [(text, "yes") for text in ["Yes, but it is faint.", "Yes, although quietly", "是的，但声音很小。"]]
    + [(text, None) for text in ["No, but there is.", "No, but yes", "No, but it could be", "Yes, but not really",
                                 "Yes, but only if it barks", "No, but it is true", "没有，但是有", "Yes, but"]],
)  # fmt: skip
def test_a_new_fact_after_but_leaves_a_verdict_standing(text, verdict):
    assert [gold for gold in ("yes", "no") if omni_yes_no(text, gold)] == [verdict] * bool(verdict)
