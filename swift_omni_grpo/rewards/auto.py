"""`omni_auto`: each row is scored by the reward that its own `problem_type` names."""

import re

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.registry import Reward, lookup, names, reward

# As EchoInk-R1, Video-R1 and HumanOmniV2 spell them. HumanOmniV2's "judge" is a yes-or-no question.
PROBLEM_TYPES = {
    "multiple choice": "omni_choice",
    "emer_ov_mc": "omni_multi_choice",
    "emer_ov": "omni_multi_choice",
    "judge": "omni_yes_no",
    "numerical": "omni_number",
    "counting": "omni_number",
    "regression": "omni_relative_error",
    "OCR": "omni_wer",
    "ASR": "omni_wer",
    "free-form": "omni_rouge",
    "temporal retrieval": "omni_temporal_iou",
    "temporal grounding": "omni_temporal_iou",
    "box": "omni_box_iou",
    "point": "omni_point",
    "translation": "omni_chrf",  # steadier than BLEU on one sentence
}


def _key(name: object) -> str:
    return re.sub(r"[\s_/-]", "", str(name).casefold())


def route(problem_type: object) -> Reward:
    """Return the reward that a `problem_type` names, or raise DataError."""
    rewards = [name for name in names() if name != "omni_auto"]
    routes = {name.removeprefix("omni_"): name for name in rewards} | {name: name for name in rewards} | PROBLEM_TYPES
    name = {_key(spelling): name for spelling, name in routes.items()}.get(_key(problem_type))
    if name is None:
        raise DataError(
            f"omni_auto does not know the problem_type {problem_type!r}. Give each row one of "
            f"{', '.join(map(repr, PROBLEM_TYPES))}, or a reward's name, such as 'omni_math'."
        )
    if lookup(name).is_async:
        raise DataError(
            f"omni_auto cannot route the problem_type {problem_type!r}, since {name} is async and scores a whole batch "
            f"at once. Name {name} in --reward_funcs instead."
        )
    return lookup(name)


@reward
def omni_auto(completion: str, /, solution: object, problem_type: object, **columns: object) -> float | None:
    """Return the score of the reward that the row's `problem_type` names."""
    row = {"solution": solution, "problem_type": problem_type, **columns}
    return route(problem_type).score([completion], {name: [value] for name, value in row.items()})[0]
