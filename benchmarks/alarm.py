"""The mismatch alarm on the released SmolVLM: healthy steps, then faults planted in vLLM.

Arguments, if any, select runs by a word of their names.
"""

import json
import sys

from benchmarks.common import PLUGINS, print_table, workspace
from swift_omni_grpo.tools.demo.arrows import QUESTION, write_arrows
from tests.support.examples import released_smolvlm
from tests.support.runs import PLUGIN, PROBES

# Two images a step, and a reward that varies in every group.
FLAGS = {"per_device_train_batch_size": 16, "max_completion_length": 16, "reward_funcs": ["spread"]}
FLAGS |= {"external_plugins": [PROBES, PLUGIN, str(PLUGINS / "planted_faults.py")], "save_strategy": "no"}
FAULTS = ("positions from the image on", "positions after the image", "half the resolution", "stale layer")
FULL = {"tuner_type": "full", "vllm_enable_lora": False}
# By name: the flags, the healthy steps, and the faults that follow, each for so many steps with a healthy one between.
RUNS = {
    "fp32, LoRA": ({"torch_dtype": "float32", "per_device_train_batch_size": 8}, 4, dict.fromkeys(FAULTS, 1)),
    "bf16, LoRA": ({"torch_dtype": "bfloat16"}, 5, dict.fromkeys(FAULTS, 3)),
    "bf16, all weights": ({"torch_dtype": "bfloat16"} | FULL, 3, {"stale layer": 3}),
    "bf16, one token": ({"torch_dtype": "bfloat16", "max_completion_length": 1}, 15, {}),
}


def measure(name, folder, rows):
    flags, last, lengths = RUNS[name]
    plan = {}
    for fault, length in lengths.items():
        plan[fault], last = [last + 1, last + length], last + length + 1
    if flags.get("max_completion_length") != 1:
        (folder / "described.jsonl").write_text(rows.read_text().replace(QUESTION, "Describe this image."))
        rows = folder / "described.jsonl"
    env = {"BENCH_FAULTS": json.dumps(plan), "OMNI_GRPO_DRIFT_PATIENCE": 0}
    run = released_smolvlm(folder / name, rows, env, **FLAGS | flags | {"max_steps": last - bool(plan)})
    stopped = run.exit_code(1500) and run.events("gave_up")[0]
    gaps, limits = run.column("omni/logprob_gap"), run.column("omni/drift_limit")
    caught = {event["step"] + 1: "alarm" for event in run.events("drift")}
    caught |= {stopped["step"] + 1: stopped["cause"].partition(":")[0]} if stopped else {}
    steps = {fault: range(first, end + 1) for fault, (first, end) in plan.items()}
    healthy = [step for step in run.step_numbers if not any(step in span for span in steps.values())]
    for fault, span in ({f"none, {len(healthy)} steps": healthy} | steps).items():
        first = next((f"{caught[step]} in rollout {at}" for at, step in enumerate(span, 1) if step in caught), "no")
        columns = ([values[step - 1] for step in span if step <= len(values)] for values in (gaps, limits))
        yield [name, fault, *(f"{min(own):.2g} to {max(own):.2g}" if own else "" for own in columns), first]


def main(words):
    folder = workspace("alarm")
    rows, names = write_arrows(folder, "alarm", 64), [n for n in RUNS if not words or any(w in n for w in words)]
    table = [line for name in names for line in measure(name, folder, rows)]
    print_table(["Run", "Fault", "Gap", "Limit", "Caught"], table)


if __name__ == "__main__":
    main(sys.argv[1:])
