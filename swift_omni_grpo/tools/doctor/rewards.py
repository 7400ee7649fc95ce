"""Checks that the rewards exist, find their columns, and tell a right answer from a wrong one."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

from swift.dataset import RowPreprocessor
from swift.rewards import orms

from swift_omni_grpo import rewards
from swift_omni_grpo.compute.optimizations import has_teacher
from swift_omni_grpo.records import reward_row
from swift_omni_grpo.rewards.answers import listed
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.rewards.guard import required_columns
from swift_omni_grpo.rewards.options import read_options
from swift_omni_grpo.tools.doctor.datasets import Rows
from swift_omni_grpo.tools.doctor.findings import Fault, Findings, Progress, Tally, attempt, cause, error, warning
from swift_omni_grpo.tools.doctor.run_config import TrainerArguments
from swift_omni_grpo.utils.wording import plural, suggestion

_TRIED = 8  # rows, for a reward of which nothing is known: it may be slow, or cost money
_WRONG = "<answer>-987654321</answer>"
_READS_OPTIONS = ("omni_choice", "omni_multi_choice", "omni_label")
_INDEX = Fault(
    "solution-index",
    "The solution is a number that is no option's text",
    "A number is not taken for an index, so no option would be paid. Write the option's letter, or its text.",
)
_ADDED_LATER = {"infer_requests", "trainer_state", "trajectory_inputs"}  # by the trainer, beside a row's columns


def check_names(args: TrainerArguments) -> Findings:
    """Check that each name in reward_funcs is registered."""
    for name in args.reward_funcs:
        if isinstance(name, str) and name not in orms:
            remedy = suggestion(name, orms, "Load the file that defines it with external_plugins.")
            if {" ", ","} & set(name):
                remedy = f"Write several as a list: [{', '.join(name.replace(',', ' ').split())}]."
            yield error("unknown-reward", f"There is no reward named {name!r}.", remedy)


def check_rewards(args: TrainerArguments) -> Findings:
    """Check the rewards' names, settings and weights."""
    yield from check_names(args)
    for name in args.reward_funcs:
        yield from attempt("reward-setup", rewards.check_setup, name)
    if args.use_gym_env or args.gym_env or args.multi_turn_scheduler:  # these may bring a reward of their own
        return
    total = len(args.reward_funcs) + len(args.reward_model or ())
    if not (total or has_teacher(args)):
        yield error("no-reward", "GRPO has no reward.", "Add reward_funcs, such as [omni_choice].")
    elif args.reward_weights is not None and len(args.reward_weights) != total:
        text = f"reward_weights has {plural(len(args.reward_weights), 'number')} for {plural(total, 'reward')}."
        yield error("reward-weights", text, "Give one weight for each.")


def check_scores(args: TrainerArguments, rows: Rows, progress: Progress) -> Findings:
    """Check that each reward finds its columns in `rows`, and scores a solution above a wrong answer."""
    tally, first = Tally(), next(iter(rows.values()))
    for name in [name for name in args.reward_funcs if name in orms]:
        columns = reward_row(first, "", "stop", [0])
        # Not built, since that may load a model. A factory says nothing of what it makes.
        needed = required_columns(object.__new__(orms[name])) if isinstance(orms[name], type) else []
        if missing := [column for column in needed if column not in {*columns, *_ADDED_LATER}]:
            present = [column for column, value in first.items() if value is not None and column != "dataset"]
            yield error(
                "reward-column",
                f"The reward {name} needs the column {missing[0]}, and the rows have {', '.join(present)}.",
                f"Add it, or rename one: `columns: {{answer: {missing[0]}}}`.",
            )
        elif rewards.probe_answers(name, first):
            for done, (place, row) in enumerate(rows.items(), 1):
                _try_built_in(name, place, row, tally)
                progress(f"Trying {name}", done, len(rows))
        elif "solution" in needed and name != "cosine" and not inspect.iscoroutinefunction(orms[name].__call__):
            yield from _try_unknown(name, orms[name](args=args), rows)
    yield from tally.findings(len(rows))


def _try_built_in(name: str, place: str, row: dict[str, Any], tally: Tally) -> None:
    """Try a built-in accuracy reward on one row, with answers that are known to be right and wrong."""
    remedy = "Such a row teaches nothing. Fix its solution, or choose the reward that fits it."
    fault = Fault("reward-blind", f"{name} does not score the gold answer above a wrong one", remedy)
    try:
        answers = rewards.probe_answers(name, row) or ()
        gold, wrong = rewards.lookup(name).score(answers, {key: [value] * 2 for key, value in row.items()})
    except Exception as problem:
        tally.add(fault, place, cause(problem))
        return
    if gold is not None and gold <= (wrong or 0):  # None leaves the row to another reward
        tally.add(fault, place, f"the solution {row.get('solution')!r:.80} scores {gold:g}")
    elif _is_an_index(name, row):
        tally.add(_INDEX, place, f"the solution is {row['solution']!r}")


def _is_an_index(name: str, row: dict[str, Any]) -> bool:
    if (route(row["problem_type"]).name if name == "omni_auto" else name) not in _READS_OPTIONS:
        return False
    options = read_options(row.get("options") or row.get("choices"), row.get("messages"))
    numbers = [text for item in listed(row["solution"]) if re.fullmatch(r"\d+(\.0)?", text := str(item).strip())]
    return bool(options.texts) and any(options.only(number) is None for number in numbers)


def _try_unknown(name: str, reward: Callable[..., Any], rows: Rows) -> Findings:
    """Try any other reward that reads `solution`, on a few rows.

    The form of answer that it wants can only be guessed, so this gives warnings and no errors.
    """
    tried = list(rows.items())[:: math.ceil(len(rows) / _TRIED)]
    for place, row in tried:
        gold = str(row["solution"])
        tagged = gold if "<answer>" in gold else f"<answer>{gold}</answer>"
        answers = [_WRONG, gold, tagged, f"<think>.</think>{tagged}", f"\\boxed{{{gold}}}"]
        columns = RowPreprocessor.rows_to_batched([reward_row(row, a, "stop", [0]) for a in answers])
        try:
            wrong, *right = reward(answers, trainer_state=None, **columns)
        except Exception as problem:
            yield warning("reward-raised", f"The reward {name} raised on {place}: {cause(problem)}", "Fix it.")
            return
        if any(score is not None and score > (wrong or 0) for score in right):
            return
    yield warning(
        "reward-blind",
        f"The reward {name} scores the solution no higher than a wrong answer in any of the "
        f"{plural(len(tried), 'row')} tried, such as {tried[0][0]}.",
        "Check that it suits these solutions. It was given each bare, in <answer> tags and in \\boxed{}.",
    )
