"""`omni_format`: checks that the completion consists of the expected blocks, in order, and nothing else."""

import re

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.rewards.registry import reward

# ms-swift hands rewards the template's response prefix with the completion: an open <think> for a thinking model,
# and an empty block for one whose thinking is off. The model may then open a block of its own.
_TEMPLATE_PREFIX = re.compile(r"\s*<think>\s*(?:</think>|(?=<think>))")


def format_tags() -> list[str]:
    """Return the tag names in OMNI_GRPO_FORMAT_TAGS, or raise ConfigError."""
    from swift_omni_grpo.settings import Settings

    setting = Settings.load().format_tags
    tags = [tag.strip() for tag in setting.split(",")]
    if len(set(tags)) < len(tags) or not all(re.fullmatch(r"\w[\w-]*", tag) for tag in tags):
        raise ConfigError(
            f"OMNI_GRPO_FORMAT_TAGS={setting!r} is not a list of different tag names. "
            "Write them with commas and without brackets, such as think,answer."
        )
    return tags


@reward
def omni_format(completion: str) -> float:
    """Return 1 if the completion is each block of OMNI_GRPO_FORMAT_TAGS once, in order, and none is empty; else 0."""
    tags = format_tags()
    if prefix := _TEMPLATE_PREFIX.match(completion):
        completion = completion[prefix.end() :]
    if tags[0] == "think" and "<think>" not in completion:
        completion = "<think>" + completion  # other servers leave the template's opening out of the text
    pieces = re.split(f"(</?(?:{'|'.join([*tags, 'think', 'answer'])})>)", completion, maxsplit=2 * len(tags) + 1)
    if pieces[1::2] != [mark for tag in tags for mark in (f"<{tag}>", f"</{tag}>")]:
        return 0.0
    between, within = pieces[0::4], pieces[2::4]
    return float(all(text.strip() for text in within) and not any(text.strip() for text in between))
