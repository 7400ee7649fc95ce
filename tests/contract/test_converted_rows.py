"""What `omni-grpo convert` writes, through ms-swift's loader, its template and the rewards that it suggests."""

import pytest

from swift_omni_grpo.rewards import lookup
from swift_omni_grpo.tools.data import writing
from swift_omni_grpo.tools.data.convert import Conversion, Request
from tests.support.media import picture, write_rows
from tests.support.published import SAMPLES, WINDOW, avqa, time_r1, write_media


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("root"))


@pytest.fixture
def load(root, tmp_path, monkeypatch):
    from swift.dataset import load_dataset

    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path))

    def convert_and_load(rows):
        source, path = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        result = Conversion(Request(str(source), media_root=str(root)), tmp_path)
        writing.write_rows(path, (row.values for row in result.converted()))
        dataset, _ = load_dataset(str(path), strict=True, remove_unused_columns=False)  # as GRPO does
        assert len(dataset) == len(rows)
        return result, dataset

    return convert_and_load


@pytest.mark.parametrize("name", SAMPLES)
def test_rows_load_encode_and_score(load, configured, name):
    result, dataset = load(SAMPLES[name])
    template, columns = configured("qwen3_omni_moe").get_template(), dataset[:]
    encoded = [template.encode(row) for row in dataset]
    assert all("input_features" in inputs for inputs in encoded)
    if name == "time-r1":  # the window of the long file is as long as the cut file
        whole, window, cut = (int(inputs["feature_attention_mask"].sum()) for inputs in encoded)
        assert abs(window - cut) < 10 and abs(whole - 4 * window) < 10
    for reward in map(lookup, (result.rewards.split()[0], "omni_auto")):
        right = [f"<think>Hm.</think><answer>{solution}</answer>" for solution in columns["solution"]]
        assert reward.score(right, columns) == [1] * len(dataset)
        assert reward.score(["<answer>A</answer>"] * len(dataset), columns) == [0] * len(dataset)


@pytest.mark.parametrize(
    ("usual", "late", "column"),
    [
        (avqa(), avqa(path="videos/cut.mp4", data_type="video"), "videos"),
        (time_r1(), time_r1(**WINDOW), "chat_template_kwargs"),
    ],
)
def test_a_column_that_first_appears_after_ten_megabytes_loads(load, usual, late, column):
    wordy = usual | {"problem" if "problem" in usual else "sentence": "Why? " * 1800}
    _, dataset = load([wordy] * 1300 + [late])
    assert sum(map(bool, dataset[column])) == 1


def test_a_folder_of_frames_loads_and_encodes(load, configured, root):
    (root / "frames").mkdir()
    for number in range(8):
        picture(root / "frames" / f"{number}.png", 64, 64, number)
    _, dataset = load([{"video": "frames", "label": "x", "start": 1, "end": 3, "fps": 2}])
    assert len(dataset[0]["videos"][0]) == 4
    assert "pixel_values_videos" in configured("qwen3_omni_moe").get_template().encode(dataset[0])


@pytest.mark.parametrize("name", ["mmau", "mmar", "daily-omni"])
def test_the_right_options_text_earns_1_and_no_others_does(load, name):
    for given, row in zip(SAMPLES[name], load(SAMPLES[name])[1], strict=True):
        texts = given.get("choices") or [option[3:] for option in given["Choice"]]
        right = given.get("answer") or texts[1]
        scores = lookup("omni_choice").score(texts, {column: [value] * len(texts) for column, value in row.items()})
        assert scores == [text == right for text in texts]
