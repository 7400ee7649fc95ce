"""How many rows one batch takes, and what follows when there are fewer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from swift_omni_grpo.tools.doctor.findings import Finding, count, error


@dataclass(frozen=True)
class Batch:
    rows: int
    arithmetic: str

    @classmethod
    def of_groups(cls, completions: int, num_generations: int) -> "Batch":
        return cls(
            completions // num_generations,
            f"a generation batch of {completions} completions / num_generations {num_generations}",
        )

    @classmethod
    def of_ppo(cls, size: int, accumulation: int | None, processes: int) -> "Batch":
        accumulation = accumulation or math.ceil(16 / size / processes)  # ms-swift's default
        return cls(
            size * accumulation * processes,
            f"per_device_train_batch_size {size} x gradient_accumulation_steps {accumulation} x "
            + count(processes, "process"),
        )


def check_rows(rows: int, batch: Batch) -> Iterator[Finding]:
    if rows < batch.rows:
        yield error(
            "too-few-rows",
            f"The training set has {count(rows, 'row')}, fewer than one batch of {batch.rows} ({batch.arithmetic}). "
            "An incomplete batch is dropped, so no step would run.",
            f"Add rows, make the batch smaller, or repeat the rows with `FILE#{batch.rows}` as the data set.",
        )
