"""`compare` pairs rows by their content, scores both results alike, and gives a verdict."""

import json

import numpy as np
import pytest

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.convert import digest
from swift_omni_grpo.tools.data.reader import Row
from swift_omni_grpo.tools.evaluation.comparison import compare
from swift_omni_grpo.tools.evaluation.identity import have_digest, identify
from swift_omni_grpo.tools.evaluation.results import Answer, Results
from tests.support.media import row, write_rows
from tests.unit.test_cli import invoke


def questions(count, text="Which"):
    return [row(f"{text} {number}?") | {"id": f"q{number}"} for number in range(count)]


def result(rows, reward="omni_choice", said="A", **scores):
    """Return what `eval` would store. `scores` has each row's score under each condition."""
    results, scores = Results([reward]), {"whole": [1.0] * len(rows)} | scores
    for at, values in enumerate(rows):
        answers = {name: [Answer(said, 1, "stop", scores={reward: float(own[at])})] for name, own in scores.items()}
        results.add([(Row(at + 1, values, at), answers)])
    about = {"format": 1, "checkpoint": "model", "dataset": "rows.jsonl", "scoring": "now", "digest": "same"}
    return about | results.record()


def earlier(release, path, rows, **arguments):
    """Return what the first or the second release would store, and write its source."""
    record = result(rows, **arguments) | {"dataset": str(write_rows(path, rows))}
    record["digest"] = digest(Row(at + 1, values, at) for at, values in enumerate(rows))
    absent = {"scoring", "user_text", "prompt", "question", "media", "clip"}
    absent |= {"digest", "index", "id", "columns"} if release == 1 else set()
    record["rows"] = [{name: one[name] for name in one.keys() - absent} for one in record["rows"]]
    return {name: record[name] for name in record.keys() - absent}


def right(percent):
    return np.arange(200) < 2 * percent


@pytest.mark.parametrize(
    ("before", "after", "outcome", "finding", "words"),
    [
        ((6, 6), (27, 25), "better", "survives", "gain does not come from the image"),
        ((6, 25), (27, 25), "better", "survives", "gain does not come from the image"),
        ((50, 10), (70, 30), "better", "survives", "gain does not come from the image"),
        ((25, 25), (80, 25), "better", "lost", "the gain comes from the image"),
        ((25, 25), (90, 50), "better", "partly lost", "part survives blanking"),
        # The gain is significant with the image and not without it, but the two do not differ significantly.
        ((25, 25), (28, 26.5), "better", "unclear", "cannot tell"),
        ((80, 25), (25, 25), "worse", None, "B is worse than A in omni_choice (-0.550"),
        ((25, 25), (26, 25), "no evidence", None, "There is no evidence"),
    ],
)
def test_the_verdict(before, after, outcome, finding, words):
    both = (result(questions(200), whole=right(whole), blanked=right(blanked)) for whole, blanked in (before, after))
    verdict = compare(*both, [], "whole")["verdict"]
    assert (verdict["outcome"], verdict["without"].get("blanked", {}).get("finding")) == (outcome, finding)
    assert words in verdict["sentence"]


def test_fewer_errors_are_better_and_the_sentence_comes_last(tmp_path):
    rows = [row(f"{number}?", "the cat sat") for number in range(30)]
    before, after = (result(rows, "omni_wer", said, muted=[0] * 30) for said in ("a dog sat", "the cat sat"))
    for name, record in (("a", before), ("b", after)):
        for one in record["rows"]:
            one["muted"]["completion"] = ""
        (tmp_path / name).write_text(json.dumps(record))
    last = invoke("compare", tmp_path / "a", tmp_path / "b").stdout.splitlines()[-1]
    assert last.startswith("B is better than A in wer (-0.667") and "comes from the audio" in last
    assert "worse than A in cer" in invoke("compare", tmp_path / "b", tmp_path / "a", "--figure", "cer").stdout
    assert "Choose one of omni_wer, wer" in invoke("compare", tmp_path / "a", tmp_path / "b", "--figure", "x").output


@pytest.mark.parametrize(("reward", "said"), [("omni_rouge", "A"), ("omni_wer", "B")])
def test_where_no_row_differs_the_interval_reflects_the_number_of_rows(reward, said):
    few, many = (result(questions(count), reward, said, whole=[0.4] * count) for count in (20, 200))
    few, many = (compare(one, one, [], "whole")["differences"] for one in (few, many))
    for name in few:
        assert few[name]["interval"][0] < many[name]["interval"][0] < 0 < many[name]["interval"][1]


def test_a_gain_on_one_clip_with_many_questions_is_no_evidence():
    alone = questions(200)
    for rows, outcome in (
        (alone, "better"),
        ([r | {"recording": f"{at // 20}.wav"} for at, r in enumerate(alone)], "no evidence"),
    ):
        both = (result(rows, whole=right(percent)) for percent in (0, 10))
        assert compare(*both, [], "whole")["verdict"]["outcome"] == outcome


def test_a_clip_is_its_content_or_its_recording(tmp_path):
    for name, content in {
        "a": b"1" * 3_000_000,
        "copy": b"1" * 3_000_000,
        "b": b"1" * 2_000_000 + b"2" * 1_000_000,
    }.items():
        (tmp_path / name).write_bytes(content)
    a, copy, b = (str(tmp_path / name) for name in ("a", "copy", "b"))

    def clip(**columns):
        return identify(row("?") | columns)["clip"]

    assert clip(videos=[a]) == clip(videos=[copy], images=[b]) != clip(videos=[b])
    assert clip(audios=[a], recording="r") == clip(audios=[b], recording="r") and clip() is None


def test_other_data_with_the_same_ids_and_letters_is_refused():
    rows = questions(20)
    for other in (questions(20, "Who"), rows[:19] + questions(20, "Who")[19:]):
        with pytest.raises(DataError, match="has another prompt"):
            compare(result(rows), result(other), [], "whole")
    unnamed = [[one | {"id": None} for one in own] for own in (rows, rows[3:5] + questions(18, "Who"))]
    with pytest.raises(DataError, match="are of different rows"):
        compare(*map(result, unnamed), [], "whole")


def test_a_renumbered_subset_and_another_instruction_compare():
    rows = [row(f"{number}?\nAnswer.") for number in range(20)]
    found = compare(result(rows, whole=range(20)), result(rows[::-3], whole=range(20)[::-3]), [], "whole")
    assert found["unpaired"] == [13, 0] and not found["changed"]
    brief = result([row(f"{number}?\nBe brief.") for number in range(20)]) | {"importer": {"instruction": "Be brief."}}
    assert compare(result(rows), brief, [], "whole")["rows"] == 20


@pytest.mark.parametrize("release", [1, 2])
def test_an_earlier_releases_result_is_checked_and_scored_again(release, tmp_path):
    rows = [one | {"options": ["A. cat", "B. dog"], "recording": f"{at // 5}"} for at, one in enumerate(questions(20))]
    old = earlier(release, tmp_path / "a.jsonl", rows, said="cat", whole=[0] * 20)
    found = compare(old, result(rows[5:], said="cat"), [], "whole")
    assert found["differences"]["omni_choice"]["first"] == 1 and "scored again" in found["notes"][0]
    assert compare(old, earlier(release, tmp_path / "moved.jsonl", rows), [], "whole")["clips"] == 4
    other = earlier(release, tmp_path / "b.jsonl", questions(20, "Who"))
    with pytest.raises(DataError, match="has another prompt"):
        compare(old, other, [], "whole")
    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(DataError, match="seem to be of different data"):
        compare(old, other, [], "whole")
    assert "were not checked" in compare(old, old, [], "whole")["notes"][0]


def test_results_with_checksums_but_no_prompts_text_are_scored_again_from_their_source(tmp_path):
    rows = [row(f"Pet {number}?\nA. cat\nB. dog") for number in range(4)]
    about = {"dataset": str(write_rows(tmp_path / "a.jsonl", rows))}
    about["digest"] = digest(Row(at + 1, values, at) for at, values in enumerate(rows))
    first, second = result(rows, "mine", "cat") | about, result(rows) | about
    for one in first["rows"] + second["rows"]:
        del one["user_text"]
    assert compare(first, second, [], "whole")["differences"]["omni_choice"]["first"] == 1
    (tmp_path / "a.jsonl").unlink()
    assert compare(second, second, [], "whole")["notes"] == []


def test_rows_that_have_since_gained_a_recording_are_still_a_results_rows():
    stored = digest([Row(1, row("Which?"))])
    assert have_digest([Row(1, row("Which?") | {"recording": "long.wav"})], stored)
    assert not have_digest([Row(1, row("Who?") | {"recording": "long.wav"})], stored)


@pytest.mark.parametrize(
    "asked", [row("Which pet?\nA. cat\nB. dog"), row("Which pet?") | {"options": {"A": "cat", "B": "dog"}}]
)
def test_answers_are_scored_again_with_the_rows_options(asked):
    """A names the right option by its text, and B by its letter, so neither is better."""
    rows = [asked | {"id": number} for number in range(30)]
    found = compare(result(rows, "mine", "cat"), result(rows, said="A"), [], "whole")
    assert found["differences"]["omni_choice"]["first"] == 1 and found["verdict"]["outcome"] == "no evidence"


def test_a_column_that_only_rows_without_a_partner_have_stops_no_comparison():
    rows = questions(4)
    whole = result([rows[0] | {"task": "music"}, *rows[1:]]) | {"by": {"task": {}}}
    assert compare(whole, result(rows[1:]), [], "whole")["by"]["task"]["(none)"]["rows"] == 3


def test_rewards_that_cannot_score_again_are_named():
    rows = questions(4)
    found = compare(result(rows, "omni_number"), result(rows), [], "whole")
    assert found["verdict"]["figure"] == "omni_choice" and "omni_number could not score 4 rows" in found["notes"][1]
    with pytest.raises(DataError, match="share no reward"):
        compare(result(rows, "mine"), result(rows, "omni_judge"), [], "whole")
    typed = [one | {"problem_type": "multiple choice"} for one in rows]
    assert list(compare(result(typed, "mine"), result(typed, "yours"), [], "whole")["differences"]) == ["omni_auto"]
