"""The normalization of transcripts keeps every mark, and drops what is not speech."""

import unicodedata

import pytest
import regex

from swift_omni_grpo.rewards import omni_cer, omni_rouge, omni_wer
from swift_omni_grpo.rewards.normalization import normalize


@pytest.mark.parametrize("reward", [omni_wer, omni_cer, omni_rouge])
@pytest.mark.parametrize(
    ("said", "solution"),
    [("ສະບາຍດີ", "ສະບາຍດຸ"), ("ข้าว", "ข่าว"), ("ကို", "ကု"), ("ទឹក", "ទុក"), ("בָּא", "בֹּא"), ("ཀི", "ཀུ"), ("ọ̀kọ", "ọ́kọ")],
)
def test_another_vowel_or_tone_is_an_error(reward, said, solution):
    assert reward(said, solution) < 1 == reward(solution, solution)


def test_no_visible_mark_of_any_script_is_dropped():
    marks = regex.findall(r"(?V1)[\p{M}--\p{Default_Ignorable_Code_Point}]", "".join(map(chr, range(0x20000))))
    assert len(marks) > 2000 and [mark for mark in marks if normalize(f"x{mark}") == ("x",)] == []


@pytest.mark.parametrize("reward", [omni_wer, omni_cer])
@pytest.mark.parametrize("tag", ["[noise]", "<unk>", "[door slams]", "<COMMA>", "[笑声]", "<|en|>", "[SPK/]"])
def test_noise_tags_are_no_words(reward, tag):
    assert reward("the cat sat", f"the {tag} cat sat{tag}") == reward(f"the cat {tag} sat", "the cat sat") == 1
    assert (reward("", tag), reward("the cat sat", tag), reward(tag, "the cat sat")) == (1, 0, 0)


def test_brackets_that_are_no_tags_keep_their_words():
    assert normalize("a < b (or c) > d [12]") == ("a", "b", "or", "c", "d", "12")


@pytest.mark.parametrize("text", ["ສະບາຍ ດີ", "សួស្តី អ្នក", "မင်္ဂလာ ပါ", "น้ำ ดื่ม", "人々 が"])
def test_spaces_and_encodings_do_not_count_in_scripts_without_spaces(text):
    for variant in (text.replace(" ", ""), text.replace(" ", "\u200b"), unicodedata.normalize("NFKD", text)):
        assert omni_wer(variant, text) == omni_cer(variant, text) == 1
