"""`omni_judge`: a model behind an OpenAI-compatible endpoint grades the answer."""

from swift_omni_grpo.rewards.answers import LONGEST_ANSWER, NO_ANSWER, agreed, answer_blocks, references
from swift_omni_grpo.rewards.options import Messages, question
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.rewards.verdicts import Case


def _only_answer(text: str) -> str | None:
    return agreed(answer_blocks(text))


@reward(background=True)
async def omni_judge(completion: str, solution: object, messages: Messages = None) -> float | None:
    """Return the judge's grade divided by 5, or None (no score) if the judge gives no verdict in time."""
    from swift_omni_grpo.rewards.judge_client import judge_for
    from swift_omni_grpo.settings import Settings

    judge = judge_for(Settings.load())
    reference = "\nor\n".join(references("omni_judge", solution, _only_answer, "a model answer, or a rubric"))
    answer = _only_answer(completion)
    # The policy is at fault here, not the judge. An answer that overflows the judge's context must not escape a 0.
    if not answer or len(answer) > 2 * LONGEST_ANSWER + len(reference):
        return NO_ANSWER
    return await judge.grade(Case(question(messages), reference, answer))
