"""`omni_box_iou` and `omni_point`: score an answer that locates something in an image."""

import math
import re
from collections.abc import Mapping

from swift_omni_grpo.rewards.answers import NO_ANSWER, agreed, final_answers, listed, statements, unusable
from swift_omni_grpo.rewards.hedges import is_hedged
from swift_omni_grpo.rewards.registry import reward

Coordinates = tuple[float, ...]

# An object's name may hold digits or a denial, as "no. 10, 12" does.
_NAME = re.compile(
    r"""(?:\b(?:label|name|description|text_content)["']?\s?:\s?|\balt=)(?:"[^"]{0,300}"|'[^']{0,300}')"""
    r"|<(?:ref|\|object_ref_start\|)>[^<]{0,300}|>[^<]{0,300}</points?>"
)
_VALUE = r"-?(?:\d{1,9}(?:\.\d{1,30})?|\.\d{1,30})(?:e-\d\d)?(?!\.?\d)"
_RUN = re.compile(rf"(?<![A-Za-z\d.-]){_VALUE}(?:(?:\s{{0,20}},\s{{0,20}}| {{1,4}}){_VALUE})+")
_FIELD = rf"""\b([xy])_?(\d{{0,2}}|min|max)["']?\s?[:=]\s?["']?({_VALUE})["']?"""
_FIELDS = re.compile(rf"(?:{_FIELD}[\s,\"']{{0,20}}){{2,}}", re.I)


def _in_order(fields: re.Match[str]) -> str:
    """Return named coordinates, such as `y1=2, x1=1`, as a plain list."""
    named = re.findall(_FIELD, fields[0].lower())
    named.sort(key=lambda field: (field[1] == "max", field[1].zfill(3), field[0]))
    return f"[{','.join(value for _, _, value in named)}]"


def _read(text: str, size: int) -> frozenset[Coordinates]:
    """Return the different points (`size` 2) or boxes (`size` 4) that a text commits to."""

    def read(answer: str) -> frozenset[Coordinates]:
        stated = "; ".join(statements(_FIELDS.sub(_in_order, _NAME.sub(" ", answer))))
        runs = [re.findall(_VALUE, run) for run in _RUN.findall(stated)]
        values = [float(value) for run in runs for value in run]
        if is_hedged(stated) or len(values) % size or any(len(run) != 2 and len(run) % size for run in runs):
            return frozenset()
        return frozenset(tuple(values[at : at + size]) for at in range(0, len(values), size))

    return agreed(map(read, final_answers(text))) or frozenset()


def _stored(solution: object) -> frozenset[Coordinates]:
    """Return the boxes in text, in four numbers, or in a list of either."""
    items = listed(solution)
    if len(items) == 4 and len(numbers := [float(item) for item in items if isinstance(item, int | float)]) == 4:
        return frozenset([tuple(numbers)])
    if any(isinstance(item, list | tuple | Mapping) for item in items[1:]) and all(parts := list(map(_stored, items))):
        return frozenset().union(*parts)
    return _read(re.sub(r"'(?=[-\d])|(?<=\d)'(?=[,\]])", "", str(solution)) if items[1:] else str(solution), 4)


def _area(box: Coordinates) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def gold_boxes(solution: object) -> list[Coordinates]:
    """Return a solution's boxes, or none unless each is `[x1, y1, x2, y2]` with an area."""
    boxes = sorted(_stored(solution))
    return boxes if all(0 < _area(box) < math.inf for box in boxes) else []


def _required_boxes(name: str, solution: object) -> list[Coordinates]:
    if not (boxes := gold_boxes(solution)):
        raise unusable(name, solution, "[10, 20, 60, 80], which is [x1, y1, x2, y2] with x1 < x2 and y1 < y2")
    return boxes


def _iou(one: Coordinates, other: Coordinates) -> float:
    shared = _area((*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])))
    return shared / (_area(one) + _area(other) - shared)


@reward
def omni_box_iou(completion: str, solution: object) -> float:
    """Return the IoU of the boxes, paired one to one. A box without a partner counts as 0 in the mean."""
    golds, boxes = _required_boxes("omni_box_iou", solution), _read(completion, 4)
    if not boxes or (len(golds) == 1 and len(boxes) > 1):
        return NO_ANSWER
    paired: dict[Coordinates, Coordinates] = {}
    total = 0.0
    for iou, gold, box in sorted(((_iou(box, gold), gold, box) for gold in golds for box in boxes), reverse=True):
        if gold not in paired and box not in paired.values():
            paired[gold], total = box, total + iou
    return min(total / max(len(golds), len(boxes)), 1.0)


@reward
def omni_point(completion: str, solution: object) -> float:
    """Return 1 if the completion's one point lies in a box of the solution, else 0."""
    golds, point = _required_boxes("omni_point", solution), agreed(_read(completion, 2))
    if point is None:
        return NO_ANSWER
    return float(any(x1 <= point[0] <= x2 and y1 <= point[1] <= y2 for x1, y1, x2, y2 in golds))
