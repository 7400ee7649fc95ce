"""The reward registry, and the rewards that ship with it. Their libraries are imported on first use."""

# ruff: noqa: F401

from swift_omni_grpo.rewards.auto import omni_auto
from swift_omni_grpo.rewards.choice import omni_choice, omni_multi_choice
from swift_omni_grpo.rewards.formatting import omni_format
from swift_omni_grpo.rewards.judge import omni_judge
from swift_omni_grpo.rewards.labels import omni_label, omni_yes_no
from swift_omni_grpo.rewards.number import omni_number, omni_relative_error
from swift_omni_grpo.rewards.overlap import omni_cer, omni_rouge, omni_wer
from swift_omni_grpo.rewards.probe import check_setup, probe_answers
from swift_omni_grpo.rewards.registry import Reward, lookup, names, reward, subscribe
from swift_omni_grpo.rewards.spatial import omni_box_iou, omni_point
from swift_omni_grpo.rewards.symbolic import omni_math
from swift_omni_grpo.rewards.temporal import omni_evidence, omni_temporal_iou, omni_temporal_iou_r1
from swift_omni_grpo.rewards.translation import omni_bleu, omni_chrf

__all__ = ["Reward", "check_setup", "lookup", "names", "probe_answers", "reward", "subscribe", *names()]
