"""A whole step with --async_generate and without, with the engine and the trainer on one core each.

Arguments, if any, select among: plugin, stock.
"""

import random
import statistics
import sys

from benchmarks.common import FAMILY, PLUGINS, print_table, start_server, start_trainer, workspace
from benchmarks.step import ENGINE, seconds_a_step
from swift_omni_grpo.tools.demo.miniature import build_miniature
from tests.support import media

GROUP, GROUPS, PROMPT, LONGEST, STEPS = 8, 8, 500, 512, 6
SHAPE = {"hidden_size": 256, "moe_intermediate_size": 512}  # at which sampling and the passes take about equally long
RUNS = {"plugin": (False, True), "stock": (True,)}  # the values of async_generate
SHOWN = ("seconds/rollout", "seconds/sync", "trainer_idle", "engine_idle")


def prompts():
    """Two of each step's prompts get the long tail."""
    draw = random.Random(0)
    texts = ["".join(draw.choices("abcdefgh ", k=PROMPT - 20)) for _ in range(GROUPS * STEPS)]
    return [media.row(f"{number:02}{'~' if number % 4 == 0 else ':'}{text}?") for number, text in enumerate(texts)]


def main(sides):
    folder = workspace("overlap")
    build_miniature(FAMILY, folder / "model", favoured=tuple("ABCD"), text_config=SHAPE)  # it never ends early
    rows = media.write_rows(folder / "rows.jsonl", prompts())
    flags = {"num_generations": GROUP, "per_device_train_batch_size": GROUP, "gradient_accumulation_steps": GROUPS}
    flags |= {"max_completion_length": LONGEST, "max_steps": STEPS, "beta": 0.04, "learning_rate": 1e-6}
    flags |= {"dataset_shuffle": False, "train_dataloader_shuffle": False, "log_rollout_offpolicy_metrics": False}
    flags["gradient_checkpointing"] = True
    table = []
    for side in sides:
        shared = {"stock": side == "stock", "env": {"OMP_NUM_THREADS": 1}}
        serving = {"extra": [str(PLUGINS / "long_tail.py")], "prefix": ("taskset", "-c", "0")}
        with start_server(folder / side, folder / "model", **shared, **serving, **ENGINE) as server:
            for is_async in RUNS[side]:
                options = shared | {"extra": [str(PLUGINS / "timers.py")], "prefix": ("taskset", "-c", "1")}
                run = start_trainer(
                    server, folder / side / str(is_async), rows, async_generate=is_async, **options, **flags
                )
                row = [side, is_async, f"{seconds_a_step(run.finish(1200), GROUPS):.2f}"]
                # The first step has no rollout ready, and the last starts none.
                shown = [run.column(f"omni/{name}")[1:-1] for name in SHOWN] if side == "plugin" else []
                table.append(row + [f"{statistics.median(values):.2f}" for values in shown])
    print_table(["Trainer", "async_generate", "Seconds a step", *SHOWN], table)


if __name__ == "__main__":
    main(sys.argv[1:] or list(RUNS))
