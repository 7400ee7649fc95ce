"""Boxes and points, as vision-language models write them."""

import random

import pytest

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards import omni_auto, omni_box_iou, omni_point, probe_answers

BOX = [10, 20, 60, 80]
FORMS = [
    "[10, 20, 60, 80]", "<answer>[10.0,20.0,60.0,80.0]</answer>", "10 20 60 80", "(10,20),(60,80)",
    "<|object_ref_start|>no. 3, 4<|object_ref_end|><|box_start|>(10,20),(60,80)<|box_end|>", "the dog(10,20),(60,80)",
    "<ref>dog</ref><box>(10,20),(60,80)</box>", "The 2 dogs are at [10, 20, 60, 80].", "狗在[10, 20, 60, 80]",
    '```json\n[\n\t{"bbox_2d": [10, 20, 60, 80], "label": "no entry, 9 5"}\n]\n```', "[[10, 20], [60, 80]]",
    '{"bbox_2d": [\n    10,\n    20,\n    60,\n    80\n]}', '{"x1": 10, "x2": 60, "y1": 20, "y2": 80}',
    "ymin=20, xmin=10, ymax=80, xmax=60", "\\boxed{[10, 20, 60, 80]}", "[10, 20, 60, 80]; [10, 20, 60, 80]",
]  # fmt: skip


@pytest.mark.parametrize("text", FORMS)
def test_a_box_is_read_as_a_completion_and_as_a_solution(text):
    assert omni_box_iou(text, BOX) == omni_box_iou(str(BOX), text) == 1


@pytest.mark.parametrize(
    "text",
    ["", "[60, 80, 10, 20]", "[10, 20, 60]", "[10, 20, 60, 80, 5]", "[10, 20, 60, 80], [0, 0, 5, 5]", "[70, 0, 90, 9]",
     "not [10, 20, 60, 80]", "maybe [10, 20, 60, 80]", "<think>[10, 20, 60, 80]</think>", "[30, 30, 30, 30]"],
)  # fmt: skip
def test_a_wrong_hedged_or_second_box_earns_nothing(text):
    assert omni_box_iou(text, BOX) == 0


def test_several_boxes_are_paired_one_to_one():
    two = [[0, 0, 10, 10], [20, 20, 30, 30]]
    for solution in (two, str(two), [str(box) for box in two], [{"bbox_2d": box} for box in two]):
        assert omni_box_iou(str(two[::-1]), solution) == 1
        assert omni_box_iou("[0, 0, 10, 5]", solution) == 0.25
        assert omni_box_iou("[0, 0, 10, 10], [0, 0, 10, 9]", solution) == 0.5
        assert omni_box_iou(str([*two, [0, 0, 9, 9], [1, 1, 9, 9]]), solution) == 0.5


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, 1) for text in ["[30, 70]", "(10,20)", '[{"point_2d": [30, 70], "label": "key 1, 2"}]', "click(x=30, y=70)",
                            '<points x1="30" y1="70" alt="no">no</points>', '{"y": 70, "x": 30}',
                            '{"name": "computer_use", "arguments": {"action": "click", "coordinate": [30, 70]}}']]
    + [(text, 0) for text in ["[70, 30]", "[-30, 70]", "[30, 70], [0, 0]", "[10, 20, 60, 80]", "30", "not (30, 70)"]],
)  # fmt: skip
def test_point(text, expected):
    assert omni_point(text, BOX) == omni_auto(text, str(BOX), "point") == expected


@pytest.mark.parametrize("solution", [[60, 20, 10, 80], [1, 2], [BOX, [1, 2, 3]], "a dog", [0, 0, float("nan"), 5]])
def test_a_solution_that_is_no_box_is_an_error(solution):
    for function in (omni_box_iou, omni_point):
        with pytest.raises(DataError, match="x1, y1, x2, y2"):
            function("[1, 2, 3, 4]", solution)


def test_the_iou_is_that_of_the_pixels_and_the_probes_tell_right_from_wrong():
    rng = random.Random(0)

    def draw():
        (x1, x2), (y1, y2) = sorted(rng.sample(range(12), 2)), sorted(rng.sample(range(12), 2))
        return [x1, y1, x2, y2], {(x, y) for x in range(x1, x2) for y in range(y1, y2)}

    for _ in range(200):
        (box, ours), (gold, theirs) = draw(), draw()
        assert omni_auto(str(box), gold, "box") == pytest.approx(len(ours & theirs) / len(ours | theirs))
        row = {"solution": [[value / 13 for value in gold], box]}
        for function in (omni_box_iou, omni_point):
            assert [function(text, **row) for text in probe_answers(function.__name__, row)] == [1, 0]
