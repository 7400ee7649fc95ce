"""BLEU and chrF are sacreBLEU's, in scripts with spaces and without."""

import random

import pytest
import sacrebleu

from swift_omni_grpo.rewards import omni_auto, omni_bleu, omni_chrf


@pytest.mark.parametrize("function", [omni_bleu, omni_chrf])
@pytest.mark.parametrize("gold", ["a", "Oui.", "好", "はい", "ใช่", "नमस्ते", "…", "Maybe not, or is it?"])
def test_the_gold_answer_earns_1_however_short(function, gold):
    assert function(f"<think>Hm.</think><answer>{gold}</answer>", ["Something else", gold]) == 1
    assert function(f"<think>{gold}</think>", gold) == function("qxz", gold) == 0


@pytest.mark.parametrize("function", [omni_bleu, omni_chrf])
@pytest.mark.parametrize(
    ("gold", "near"),
    [
        ("今天的天气非常好。", "今天的天气非常差。"),
        ("今日はとてもいい天気です", "昨日はとてもいい天気です"),
        ("วันนี้อากาศดีมากเลย", "วันนี้อากาศดีมากนะ"),
    ],
)
def test_a_near_miss_without_spaces_earns_most(function, gold, near):
    assert 0.6 < function(near, gold) < 1


def test_shared_punctuation_earns_no_bleu():
    assert omni_bleu("Non.", "Oui.") == omni_bleu(".", "Oui.") == 0


def test_the_scores_equal_sacrebleus():
    rng = random.Random(0)
    for units, glue, tokenizer in ((["the", "Dog", "sat,", "on", "it."], " ", "13a"), ("今天气很好", "", "zh")):
        for _ in range(50):
            answer, gold = (glue.join([units[0], *rng.choices(units, k=rng.randint(1, 9))]) for _ in range(2))
            bleu = sacrebleu.sentence_bleu(answer, [gold], tokenize=tokenizer).score
            assert 100 * omni_bleu(answer, gold) == pytest.approx(bleu)
            chrf = sacrebleu.sentence_chrf(answer, [gold]).score
            assert 100 * omni_auto(answer, gold, "translation") == pytest.approx(chrf)
