"""Error rates, intervals, `compare` and `filter`, on results without a model."""

import json
from pathlib import Path

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.evaluation import error_rates, filtering, intervals
from swift_omni_grpo.tools.evaluation.comparison import compare
from swift_omni_grpo.tools.evaluation.figures import figures
from tests.unit.test_cli import invoke

TEXTS = st.lists(
    st.sampled_from(["the", "Colour,", "color", "twenty", "20", "uh", "won't", "[noise]"]), max_size=6
).map(" ".join)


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


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1))
def test_corpus_rates_are_jiwers(pairs):
    references, said = zip(("the end", "the"), *pairs, strict=True)
    record = released([0] * len(said), "omni_wer", references, said) | {"num_samples": 1}
    found = figures(record, record["rows"], [], None)["figures"]
    texts = [[error_rates.normalised(text, "english") for text in side] for side in (references, said)]
    assert found["wer"]["whole"]["value"] == pytest.approx(jiwer.wer(*texts))
    assert found["cer"]["whole"]["value"] == pytest.approx(jiwer.cer(*texts))


def test_the_normalisers():
    said = "<think>Hm.</think><answer>The color of 20 cats</answer>"
    assert error_rates.errors("wer", "The colour of twenty cats.", [said], "english") == (0, 5)
    assert error_rates.errors("wer", "dab", ["a b c d"], "english") == (4, 1), "a rate may pass 100%"
    assert [error_rates.pick_normalizer([text]) for text in ("It\u2019s here", "Él está", "你好")] == [
        "english",
        "basic",
        "basic",
    ]


def right_or_wrong(random, rows):
    """B mends a tenth of the rows and spoils 4 in 100."""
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


def test_a_perfect_score_and_no_change_are_not_certain():
    assert intervals.of_mean([1.0] * 20) == pytest.approx([0.839, 1], abs=1e-3)
    assert intervals.of_difference([1.0] * 20, [1.0] * 20) == pytest.approx([-0.089, 0.089], abs=1e-3)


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


def test_what_compare_and_filter_cannot_do_gets_its_cause():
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
    with pytest.raises(DataError, match="No row is left"):
        filtering.kept_rows(one | {"rows_in_file": 1}, {0: "always right"}, Path())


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
