"""Bytes and seconds of a weight sync beside stock ms-swift's, and what the per-step checks cost."""

import itertools
import statistics

from benchmarks.common import FAMILY, PLUGINS, clips, print_table, start_server, start_trainer, workspace
from swift_omni_grpo.tools.demo.miniature import build_miniature
from tests.support import media
from tests.support.runs import GAP, LORA, read_lines

# Like the released model, nearly all of it is experts.
WIDER = {"num_hidden_layers": 6, "num_experts": 32, "moe_intermediate_size": 256}
STEPS = 6
SLOW = {"learning_rate": 1e-5}  # any faster, and stock soon samples a placeholder and crashes
TIMERS = [str(PLUGINS / "timers.py")]
CHECKS = ("tokens and drift", "checksums", "load tracing")


def per_step(run, server):
    """The median of each timing over the steps after the first, which sends everything on both sides."""
    lines = read_lines(run.folder / "timings.jsonl") + read_lines(server.folder / "timings.jsonl")
    ends = [line["at"] for line in lines if line["name"] == "step"]
    medians = {
        name: statistics.median(
            sum(line["value"] for line in lines if line["name"] == name and start < line["at"] <= end)
            for start, end in itertools.pairwise(ends)
        )
        for name in ("bytes", "sync", "step", "repeated load", *CHECKS)
    }
    return medians | {name: medians[name] - medians["repeated load"] for name in ("sync", "step")}


def main():
    folder = workspace("sync")
    build_miniature(FAMILY, folder / "model", text_config=WIDER, favoured=tuple("ABCD"))
    rows = media.write_rows(folder / "rows.jsonl", clips(folder, 2 * STEPS, seconds=5, size=(128, 128)))
    flags = {"num_generations": 8, "per_device_train_batch_size": 16, "max_completion_length": 32, "max_steps": STEPS}
    found = {}
    for side in ("stock", "plugin"):
        with start_server(folder / side, folder / "model", stock=side == "stock", extra=TIMERS) as server:
            for tuner, options in (("full", {}), ("LoRA", LORA)):
                run = start_trainer(
                    server, folder / side / tuner, rows, stock=side == "stock", extra=TIMERS, **flags | options | SLOW
                )
                found[side, tuner] = per_step(run.finish(), server) | {"gap": max(run.column(GAP))}
    table = []
    for tuner in ("full", "LoRA"):
        stock, ours = found["stock", tuner], found["plugin", tuner]
        table.append(
            [
                tuner,
                f"{stock['bytes'] / 1e6:.1f} / {ours['bytes'] / 1e6:.1f} ({ours['bytes'] / stock['bytes']:.2f}x)",
                f"{stock['sync']:.2f} / {ours['sync']:.2f} ({ours['sync'] / stock['sync']:.2f}x)",
                f"{stock['step']:.1f} / {ours['step']:.1f}",
                f"{stock['gap']:.0e} / {ours['gap']:.0e}",
                f"{sum(ours[name] for name in CHECKS) / ours['step']:.1%}: "
                + ", ".join(f"{name} {1000 * ours[name]:.0f} ms" for name in CHECKS),
            ]
        )
    print_table(
        ["Tuning", "MB a sync, stock / plugin", "Seconds a sync", "Seconds a step", "Largest gap", "Checks"], table
    )


if __name__ == "__main__":
    main()
