"""Checks whether a recipe's batch layout keeps enough of a group on one rank to share its prompt."""

import math


def prompt_passes(together: int, num_generations: int) -> float:
    """Return how often a pass computes each prompt on average, if `together` consecutive samples can share it."""
    period = math.lcm(together, num_generations)
    pieces = period // together + period // num_generations - 1
    return pieces / (period // num_generations)


def advice(batch_size: int, accumulation_steps: int, num_generations: int, ranks: int = 1) -> str | None:
    """Return advice on a better layout if this one computes a prompt more than twice or shares none, else None."""
    samples = batch_size * accumulation_steps  # of one rank in one step
    passes = prompt_passes(samples, num_generations)
    if passes <= 2 and (samples > 1 or num_generations == 1):
        return None
    steps = math.lcm(batch_size, num_generations) // batch_size
    fewer, remainder = divmod(ranks * accumulation_steps, steps)
    problem = (
        f"A rank takes {samples} of a group's {num_generations} completions in a step, so each pass computes the "
        f"prompt {passes:.3g} times."
    )
    remedy = f"gradient_accumulation_steps {steps} computes it once, for up to {passes:.3g} times less work"
    if fewer and not remainder:
        return f"{problem} On {fewer} of the {ranks} ranks, {remedy} on the same samples a step."
    return f"{problem} {remedy}, with more samples a step."
