import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_omni_grpo import reward
from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.rewards import Reward, lookup, names, omni_choice, subscribe
from swift_omni_grpo.rewards.answers import NO_ANSWER


@pytest.mark.parametrize(
    "text",
    [
        "B", "b", " B. ", "(B)", "[b]", "**B**", "B) a dog", "B. A dog barks", "B: dog", "\\boxed{B}",
        "\\boxed{\\text{B}}", "\uff22", "The answer is B.", "Answer: (b)", "I choose B", "答案是B", "答案\uff1aB。",
        "<answer>B</answer>", "<ANSWER> b </ANSWER>", "<answer>B", "<think>A? No.</think><answer>B</answer>",
        "It must be A.</think>B", "A dog barks, so the answer is B", "<answer>B</answer><answer>B</answer>",
        "I think it is (B).", "The correct option is B, a dog.", "It's B because dogs bark, unlike A.",
    ],
)  # fmt: skip
def test_answers_as_models_write_them(text):
    assert omni_choice(text, "B") == 1
    assert omni_choice(text, "A") == 0


@pytest.mark.parametrize(
    "text",
    [
        "", "AB", "A or B", "B or A", "B, C", "B/C", "(A) (B)", "A. cat B. dog", "The answer is A or B",
        "A dog barks", "<think>The answer is B", "<think>B</think>", "<answer>A</answer><answer>B</answer>",
        "The answer is A. The answer is B.", "The answer is a dog", "Because",
    ],
)  # fmt: skip
def test_hedges_and_reasoning_name_no_option(text):
    assert omni_choice(text, "B") is NO_ANSWER


@pytest.mark.parametrize("solution", ["B", "<answer>B</answer>", "(B)", "B. a dog"])
def test_solutions_as_data_sets_write_them(solution):
    assert (omni_choice("B", solution), omni_choice("C", solution)) == (1, 0)


def test_a_solution_without_a_letter_is_matched_as_text():
    assert omni_choice("<answer>Dog barking.</answer>", "dog barking") == 1
    assert omni_choice("cat", "dog barking") == 0
    assert omni_choice("2", 2) == 1


@pytest.mark.parametrize("solution", [None, "", " "])
def test_an_empty_solution_is_an_error(solution):
    with pytest.raises(DataError, match="solution"):
        omni_choice("A", solution)


PIECES = st.sampled_from(["A", "B", "c", " ", "(", ")", ".", "or", "answer", "<answer>", "</answer>", "</think>", "\n"])


@given(st.lists(PIECES | st.text(max_size=5)).map("".join))
def test_no_text_raises_or_earns_two_answers(text):
    assert sum(omni_choice(text, letter) for letter in "ABCD") in (0, 1)


def test_the_decorator_registers_in_either_order_and_returns_the_function():
    @reward
    def early(completion):
        return 1

    seen = {}
    subscribe(lambda entry: seen.update({entry.name: entry.function}))

    @reward(name="renamed")
    def late(completion):
        return 2

    @reward("positional")
    def last(completion):
        return 3

    assert (seen["early"], seen["renamed"], seen["positional"], late("")) == (early, late, last, 2)


def test_a_reward_gets_its_own_row_of_the_columns_it_names():
    def near(completion, solution, trainer_state, weight=1):
        return None if solution is None else weight * (completion == solution) + trainer_state

    columns = {"solution": ["a", "b", None], "trainer_state": 10, "unused": [1, 2, 3]}
    assert Reward("near", near).score(["a", "a", "a"], columns) == [11, 10, None]


def test_an_async_reward_scores_its_rows_concurrently():
    arrived = []

    async def meet(completion, **columns):
        arrived.append(completion)
        await asyncio.sleep(0)
        return len(arrived) + columns["bonus"]

    assert asyncio.run(Reward("meet", meet).score_async(["x", "y"], {"bonus": [0, 1]})) == [2, 3]


def test_a_missing_column_is_named():
    with pytest.raises(ConfigError, match=r"needs the column 'solution'.*answer"):
        Reward("omni_choice", omni_choice).score(["A"], {"answer": ["A"]})


def test_a_batch_style_reward_is_told_so():
    with pytest.raises(ConfigError, match="one completion at a time"):
        Reward("batch", lambda completions: [1.0]).score(["A"], {})


def test_rewards_are_found_by_name_and_a_near_miss_gets_a_suggestion():
    assert "omni_choice" in names()
    assert lookup("omni_choice").required_columns == ("solution",)
    with pytest.raises(ConfigError, match="Did you mean omni_choice"):
        lookup("omni_choise")


def test_an_exception_says_which_row_raised_it():
    def invert(completion):
        return 1 / len(completion)

    async def invert_later(completion):
        return invert(completion)

    with pytest.raises(ZeroDivisionError) as plain:
        Reward("invert", invert).score(["a", "", "b"], {})
    with pytest.raises(ZeroDivisionError) as awaited:
        asyncio.run(Reward("invert", invert_later).score_async(["a", "b", ""], {}))
    assert (plain.value.omni_row_index, awaited.value.omni_row_index) == (1, 2)
