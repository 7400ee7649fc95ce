"""Checks a built-in reward without a model: whether its settings are usable, and whether it tells right from wrong."""

import contextlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.answers import answer_blocks, listed
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.rewards.formatting import format_tags
from swift_omni_grpo.rewards.labels import gold_yes_no
from swift_omni_grpo.rewards.registry import is_built_in
from swift_omni_grpo.rewards.spatial import gold_boxes
from swift_omni_grpo.rewards.temporal import gold_spans

_WRONG = "qwfp"  # no reward reads it as an answer, or as a word of one


def check_setup(name: str) -> None:
    """Raise ConfigError if the settings of the reward `name` are unusable. Contacts nothing."""
    if name == "omni_format":
        format_tags()
    elif name == "omni_judge":
        from swift_omni_grpo.rewards.judge_client import judge_for
        from swift_omni_grpo.settings import Settings

        judge_for(Settings.load())


def probe_answers(name: str, row: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return a right and a wrong completion for `row`, or None unless `name` is a built-in accuracy reward.

    An unusable row gets a pair too. Scoring it raises the error that training would.
    """
    if name == "omni_auto":
        with contextlib.suppress(DataError):
            name = route(row.get("problem_type")).name
    if name in ("omni_format", "omni_judge", "omni_evidence") or not is_built_in(name):
        return None
    solution, wrong = row.get("solution"), _WRONG
    items = ["".join(answer_blocks(str(item))[:1]) for item in listed(solution)]
    right = ", ".join(items if name == "omni_multi_choice" else items[:1])
    if name == "omni_yes_no":
        right, wrong = ("yes", "no") if gold_yes_no(right) else ("no", "yes")
    elif name.startswith("omni_temporal_iou"):
        right = "; ".join(f"{Decimal(repr(a)):f} to {Decimal(repr(b)):f}" for a, b in gold_spans(solution) or ())
    elif name == "omni_box_iou":
        right = "; ".join(str(list(box)) for box in gold_boxes(solution))
    elif name == "omni_point":
        right = "".join(str([(x1 + x2) / 2, (y1 + y2) / 2]) for x1, y1, x2, y2 in gold_boxes(solution)[:1])
    return f"<answer>{right}</answer>", f"<answer>{wrong}</answer>"
