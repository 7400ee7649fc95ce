"""Checks the number of processes against the GPUs, and the number of rows against the batch that they make."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.doctor.findings import Finding, error, warning
from swift_omni_grpo.utils.wording import plural


@dataclass(frozen=True)
class Processes:
    """The number of trainer processes, on one node and on all nodes."""

    per_node: int
    total: int

    @classmethod
    def of(cls, environ: Mapping[str, str], gpus: int) -> "Processes":
        """Return the processes that `swift` would start, or that another launcher has started."""
        if "NPROC_PER_NODE" not in environ and "NNODES" not in environ:
            return cls(_number(environ, "LOCAL_WORLD_SIZE"), _number(environ, "WORLD_SIZE"))
        automatic = environ.get("NPROC_PER_NODE") in ("gpu", "auto")
        per_node = max(gpus, 1) if automatic else _number(environ, "NPROC_PER_NODE")
        return cls(per_node, per_node * _number(environ, "NNODES"))


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "1").partition(":")[0].strip()  # torchrun takes MIN:MAX nodes
    if not text.isdecimal() or not int(text):
        raise ConfigError(f"{name} is {environ[name]!r}. It must be a whole number above 0.")
    return int(text)


def check_visible(named: list[str], found: int) -> Iterator[Finding]:
    """Check that torch, which has `found` GPUs, sees all those `named` in CUDA_VISIBLE_DEVICES."""
    if not found:
        yield warning(
            "no-gpu",
            "torch sees no GPU on this machine.",
            "Run the doctor where the job will run, or set use_cpu: true to train on the CPU.",
        )
    elif found < len(named):
        yield error(
            "devices",
            f"CUDA_VISIBLE_DEVICES names {plural(len(named), 'GPU')}, and torch sees {found}.",
            "Name each GPU once, and only those that nvidia-smi lists.",
        )


def check_trainer(processes: int, gpus: int, one_each_for: str | None) -> Iterator[Finding]:
    """Check that a node's processes can share its GPUs.

    Given spare GPUs, ms-swift splits each process's model over them. `one_each_for` is a key that forbids that.
    """
    problem = f"The trainer has {plural(processes, 'process')} a node (NPROC_PER_NODE) and {plural(gpus, 'GPU')}"
    remedy = f"Set NPROC_PER_NODE to {gpus}, or give it {plural(processes, 'GPU')} in CUDA_VISIBLE_DEVICES."
    if gpus % processes:
        yield error("process-count", f"{problem}, which they cannot share evenly.", remedy)
    elif gpus > processes and one_each_for:
        yield error("process-count", f"{problem}. With {one_each_for}, each process must have exactly one.", remedy)


def check_share(server: list[str], left: int, processes: int) -> Iterator[Finding]:
    """Check that the GPUs `left` beside the recipe's own server are enough for the trainer's processes."""
    if processes > left:
        yield error(
            "process-count",
            f"The trainer needs {plural(processes, 'GPU')}, and the server, on {','.join(server)}, leaves it {left}.",
            "Lower NPROC_PER_NODE, or give the server fewer in OMNI_GRPO_SERVER_DEVICES.",
        )


def check_server(tensor_parallel: int, data_parallel: int, gpus: int) -> Iterator[Finding]:
    needed = tensor_parallel * data_parallel
    if needed != gpus:
        yield (error if needed > gpus else warning)(
            "devices",
            f"The server has {plural(gpus, 'GPU')} and takes {needed}: vllm_tensor_parallel_size {tensor_parallel} x "
            f"vllm_data_parallel_size {data_parallel}.",
            "Change one of the two, or the server's devices.",
        )


@dataclass(frozen=True)
class Batch:
    """The number of rows that one batch takes, and the arithmetic behind it in words."""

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
            + plural(processes, "process"),
        )


def check_rows(rows: int, batch: Batch) -> Iterator[Finding]:
    if rows < batch.rows:
        yield error(
            "too-few-rows",
            f"The training set has {plural(rows, 'row')}, fewer than one batch of {batch.rows} ({batch.arithmetic}). "
            "An incomplete batch is dropped, so no step would run.",
            f"Add rows, make the batch smaller, or repeat the rows with `FILE#{batch.rows}` as the data set.",
        )
