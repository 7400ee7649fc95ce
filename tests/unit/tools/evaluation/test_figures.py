"""Error rates, intervals, `compare` and `filter`, on results without a model."""

import json

import jiwer
import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from whisper_normalizer.english import EnglishTextNormalizer

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards import omni_cer, omni_wer
from swift_omni_grpo.tools.evaluation import filtering, measures
from swift_omni_grpo.tools.evaluation.comparison import compare
from swift_omni_grpo.tools.evaluation.figures import figures
from tests.unit.test_cli import invoke

TEXTS = st.lists(
    st.sampled_from(["the", "Colour,", "color", "twenty", "20", "uh", "won't", "[noise]"]), max_size=6
).map(" ".join)
ENGLISH = EnglishTextNormalizer()
SCRIPTS = {
    "Hindi": (" ", "मेरा मेरी नाम नीम है हैं क्या ज़रूर हूँ"),
    "Tamil": (" ", "வணக்கம் என் பெயர் பொய் போய் தமிழ் கௌரவம்"),
    "Arabic": (" ", "كَتَبَ كُتُب مرحبا أنا إلى لا آخر"),
    "Thai": ("", "น้ำ ทำ งาน ข้าว ข่าว ดี ดู เด็กๆ"),
    "Chinese": ("", "今天 天气 很 好 交易 \u3007"),
    "Japanese": ("", "今日 は が か コーヒー 人々 です"),
}
PIECES = [
    "cat",
    "Cat,",
    "[noise]",
    "<unk>",
    "1,000",
    *(word for _, own in SCRIPTS.values() for word in own.split()[:2]),
]
MIXED = st.lists(st.sampled_from(PIECES), max_size=6).map(" ".join)


def released(scores, reward="omni_choice", solutions=None, completions=None):
    """A result with the keys of the first release, and no others."""
    rows = [
        {"line": at + 1, "solution": solutions[at] if solutions else "A"}
        | {
            "whole": {
                "completion": completions[at] if completions else "A",
                "finish_reason": "stop",
                "prompt_tokens": 9,
                "scores": {reward: score},
            }
        }
        for at, score in enumerate(scores)
    ]
    about = {"format": 1, "complete": True, "checkpoint": "model", "dataset": "rows.jsonl", "left_out": {}}
    return about | {"scores": {reward: {}}, "conditions": {"whole": {}}, "rows": rows}


def corpus(references, said, normalizer="standard", reward="omni_wer"):
    record = released([0] * len(said), reward, references, said) | {"num_samples": 1}
    found = figures(record, [], normalizer)["figures"]
    return {name: one["whole"]["value"] for name, one in found.items() if name != reward}


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1))
def test_corpus_rates_are_jiwers_after_whispers_english_normalizer(pairs):
    references, said = zip(("the end", "the"), *pairs, strict=True)
    texts = [[" ".join(ENGLISH(text).split()) for text in side] for side in (references, said)]
    assert corpus(references, said, "english") == pytest.approx({"wer": jiwer.wer(*texts), "cer": jiwer.cer(*texts)})


@pytest.mark.parametrize("script", SCRIPTS)
def test_corpus_rates_are_jiwers_on_clean_text(script):
    """In a script without spaces, jiwer is given each character as a word."""
    random, (gap, vocabulary) = np.random.default_rng(0), SCRIPTS[script]
    texts = [[gap.join(random.choice(vocabulary.split(), random.integers(1, 9))) for _ in range(40)] for _ in "AB"]
    as_words = texts if gap else [list(map(" ".join, side)) for side in texts]
    assert corpus(*texts) == pytest.approx({"wer": jiwer.wer(*as_words), "cer": jiwer.cer(*texts)})
    assert corpus(*texts, "none") == pytest.approx({"wer": jiwer.wer(*texts), "cer": jiwer.cer(*texts)})


@pytest.mark.parametrize("normalizer", ["standard", "english", "basic", "none"])
def test_a_wrong_vowel_is_a_wrong_word(normalizer):
    assert corpus(["मेरा नाम राम है"], ["मेरी नीम रोम हो"], normalizer)["wer"] == 1


def test_spaces_between_chinese_words_are_no_errors():
    assert corpus(["甚至 出现 交易"], ["甚至出现交易"]) == {"wer": 0, "cer": 0}


@pytest.mark.parametrize("normalizer", ["standard", "english"])
@pytest.mark.parametrize("more", ["café", "你好"])
def test_no_row_changes_anothers_errors(normalizer, more):
    references, said = ["The colour of twenty cats isn't grey"] * 20, ["the color of 20 cats is not gray"] * 20
    record = released([0] * 21, "omni_wer", [*references, more], [*said, more]) | {"num_samples": 1}
    english = figures(record, ["solution"], normalizer)["by"]["solution"][references[0]]
    assert english["figures"]["wer"]["whole"]["value"] == corpus(references, said, normalizer)["wer"]


def test_the_second_of_two_references_counts_as_in_the_reward():
    references = ["a cat sat", "the dog ran off"]
    assert omni_wer(references[1], references) == 1 and corpus([references], references[1:]) == {"wer": 0, "cer": 0}


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(MIXED.map("a {}".format), min_size=1, max_size=3), MIXED, st.sampled_from(["{}", "<answer>{}</answer>"])
)
def test_a_rows_reward_is_one_minus_its_error_rate(references, text, frame):
    said = frame.format(text)
    rates = corpus([references], [said])
    assert omni_wer(said, references) == pytest.approx(max(0, 1 - rates["wer"]))
    assert omni_cer(said, references) == pytest.approx(max(0, 1 - rates["cer"]))


def test_the_normalisers():
    said = "<think>Hm.</think><answer>The color of 20 cats</answer>"
    assert measures.errors("wer", "The colour of twenty cats.", [said], "english") == (0, 5)
    assert measures.errors("wer", "The colour of twenty cats.", [said], "standard") == (2, 5)
    assert measures.errors("wer", "dab", ["a b c d"], "english") == (4, 1), "a rate may pass 100%"


def test_corpus_bleu_and_chrf_are_sacrebleus():
    said = ["The cat sat on the mat.", "It rains a lot here in May.", "He left."]
    references = [["The cat sat on a mat.", "A cat is on the mat."], ["It rains a lot in May.", "May is wet."]]
    references.append(["He has left.", "He went away."])
    streams = list(zip(*references, strict=True))
    expected = {"bleu": sacrebleu.corpus_bleu(said, streams).score, "chrf": sacrebleu.corpus_chrf(said, streams).score}
    assert corpus(references, said, reward="omni_chrf") == pytest.approx({k: v / 100 for k, v in expected.items()})
    before = released([0] * 30, "omni_bleu", references * 10, ["No idea."] * 30)
    found = compare(before, released([0] * 30, "omni_bleu", references * 10, said * 10), [], "whole")
    low, high = found["differences"]["bleu"]["interval"]
    assert 0 < low < expected["bleu"] / 100 < high and found["verdict"]["figure"] == "bleu"


@pytest.mark.parametrize(
    ("said", "solutions", "expected"),
    [
        (
            ["B. a cat", "The answer is B.", "<think>Hm</think>B"] * 6 + ["B", "C"],
            "ABCD" * 5,
            {"answer": "b", "share": 0.95},
        ),
        (["<think>Hm"] * 20, "ABCD" * 5, {"answer": "", "share": 1}),
        ("ABCD" * 5, "ABCD" * 5, None),
        ("A" * 20, "A" * 20, None),
        ("AAA", "ABC", None),
    ],
)
def test_nearly_one_answer_to_everything_is_noticed(said, solutions, expected):
    record = released([0] * len(said), "omni_choice", solutions, said) | {"num_samples": 1}
    assert figures(record, [], "standard")["one_answer"] == expected


def right_or_wrong(random, rows):
    """B corrects a tenth of the rows and spoils 4 in 100."""
    cell = random.choice(4, rows, p=[0.5, 0.1, 0.04, 0.36])
    first, second = (np.isin(cell, cells).astype(float).tolist() for cells in ((0, 2), (0, 1)))
    return released(first), released(second), "omni_choice", 0.06


def graded(random, rows):
    first = random.beta(5, 2, rows)
    return released(first.tolist()), released((first + random.normal(0.02, 0.1, rows)).tolist()), "omni_choice", 0.02


def transcripts(random, rows):
    lengths, references = random.integers(1, 20, rows), lambda: [" ".join("w" * length) for length in lengths]
    said = [[" ".join("w" * random.binomial(length, right)) for length in lengths] for right in (0.8, 0.85)]
    return *(released([0] * rows, "omni_wer", references(), one) for one in said), "wer", -0.05


@pytest.mark.parametrize(
    ("draw", "rows"), [(right_or_wrong, 50), (right_or_wrong, 300), (graded, 50), (transcripts, 40)]
)
def test_the_interval_covers_a_known_difference_95_times_in_100(draw, rows):
    random, covered = np.random.default_rng(0), 0
    for _ in range(500):
        first, second, name, truth = draw(random, rows)
        low, high = compare(first, second, [], "whole")["differences"][name]["interval"]
        covered += low <= truth <= high
    print(covered / 5)
    assert 93 <= covered / 5 <= 97.5


def test_compare_pairs_an_old_result_with_a_new_one(tmp_path):
    first, second = released([0, 1, 0, 1]), released([1, 1, 1, 0, 1])
    for at, row in enumerate(second["rows"]):
        row |= {"index": at, "id": f"[b]q{at}", "columns": {"task": "music" if at % 2 else "speech"}}
    for name, record in (("a", first), ("b", second), ("c", released([1], solutions=["B"])), ("d", {"format": 1})):
        (tmp_path / name).write_text(json.dumps(record))
    record = json.loads(invoke("compare", tmp_path / "a", tmp_path / "b", "--by", "task", "--json").stdout)
    assert record["differences"]["omni_choice"]["difference"] == 0.25 and record["unpaired"] == [0, 1]
    assert {name: one["differences"]["omni_choice"]["difference"] for name, one in record["by"]["task"].items()} == {
        "music": -0.5,
        "speech": 1,
    }
    said = invoke("compare", tmp_path / "a", tmp_path / "b").stdout
    assert "+0.250" in said and "3 rows changed" in said and "[b]q3: omni_choice 1 to 0" in said
    assert "are of different rows" in invoke("compare", tmp_path / "a", tmp_path / "c").output
    assert "is no result with rows" in invoke("compare", tmp_path / "a", tmp_path / "d").output
    assert "--num_samples 8" in invoke("filter", tmp_path / "a", "-o", tmp_path / "kept.jsonl").output


def test_what_compare_and_filter_cannot_do_gets_its_cause(tmp_path):
    one, elsewhere = released([1]), released([1])
    elsewhere["rows"][0]["line"] = 9
    for other, by, condition, cause in (
        (released([1], "omni_wer"), (), "whole", "share no reward"),
        (one, (), "muted", "Not both have the condition muted"),
        (one, ["task"], "whole", "task"),
        (elsewhere, (), "whole", "no row in common"),
    ):
        with pytest.raises(DataError, match=cause):
            compare(one, other, by, condition)
    with pytest.raises(DataError, match="has no reward omni_wer"):
        filtering.verdicts(one, "omni_wer", [])
    one["rows"][0]["index"] = 0
    (tmp_path / "a").write_text(json.dumps(one | {"rows_in_file": 1, "num_samples": 2, "importer": {"source": "rows"}}))
    assert "No row is left: 1 always right" in invoke("filter", tmp_path / "a", "-o", tmp_path / "kept.jsonl").output


def test_which_rows_teach():
    def answers(*scores):
        return {"scores": {"r": sum(scores) / 2}, "samples": [{"scores": {"r": score}} for score in scores]}

    rows = [{"whole": answers(*scores)} for scores in ((1, 1), (0, 0), (0.4, 0.4), (0, 1), (0, 1), (0.2, 0.9))]
    rows[3]["muted"], rows[4]["muted"] = answers(1, 0), answers(0, 0)
    record = {
        "scores": {"r": {}},
        "num_samples": 2,
        "left_out": {},
        "rows": [r | {"index": at} for at, r in enumerate(rows)],
    }
    assert list(filtering.verdicts(record, None, ["muted"]).values()) == [
        "always right", "never right", "always scored alike", "as good when muted", "kept", "kept",
    ]  # fmt: skip
    assert filtering.verdicts(record, None, [])[3] == "kept"
