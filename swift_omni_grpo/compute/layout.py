"""Whether a recipe's micro-batches hold enough of a group to share its prompt."""

import math


def prompt_passes(batch_size: int, num_generations: int) -> float:
    """How often a pass computes one prompt, on average: once in each micro-batch that its group reaches into."""
    period = math.lcm(batch_size, num_generations)
    pieces = period // batch_size + period // num_generations - 1
    return pieces / (period // num_generations)


def advice(batch_size: int, accumulation_steps: int, num_generations: int) -> str | None:
    """A better layout with the same samples a step, if this one computes a prompt more than twice or shares none."""
    passes = prompt_passes(batch_size, num_generations)
    if passes <= 2 and batch_size > 1:
        return None
    samples = batch_size * accumulation_steps
    sizes = [size for size in range(batch_size, min(samples, num_generations) + 1) if samples % size == 0]
    best = min(sizes, key=lambda size: prompt_passes(size, num_generations), default=batch_size)
    problem = (
        f"With per_device_train_batch_size {batch_size}, each pass computes a prompt {passes:.3g} times for its "
        f"{num_generations} completions: they share it only inside one micro-batch."
    )
    if best == batch_size:
        return f"{problem} per_device_train_batch_size {num_generations} would share it, with more samples a step."
    return (
        f"{problem} per_device_train_batch_size {best} with gradient_accumulation_steps {samples // best} keeps the "
        "samples a step, and needs memory for the further completions but not for further prompts."
    )
