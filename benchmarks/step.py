"""A whole step through real ms-swift and vLLM, stock and with the plugin: on 720p video, and on short text.

Arguments, if any, select among: video, text.
"""

import itertools
import statistics
import sys

from benchmarks.common import FAMILY, PLUGINS, print_table, start_server, start_trainer, workspace
from benchmarks.media import MEDIA, five_films
from swift_omni_grpo.tools.demo.miniature import build_miniature
from tests.support import media
from tests.support.runs import GAP, PROCESSES_AS_ON_A_GPU, read_lines

PHASES = ("decode", "sync", "rollout", "reward", "forward", "backward", "optimizer")
GROUP = 8
# vLLM's own limits, batch size, prefix cache, processes and threads.
ENGINE = {"vllm_max_model_len": None, "vllm_engine_kwargs": {}}
ENGINE_ENV = PROCESSES_AS_ON_A_GPU | {"OMP_WAIT_POLICY": None}
WORKLOADS = {
    # One step fewer than there are films, so that the last step prefetches one too.
    "video": {"per_device_train_batch_size": 8, "max_completion_length": 8, "max_steps": 4},
    "text": {"per_device_train_batch_size": 16, "max_completion_length": 128, "max_steps": 12},
}


def seconds_a_step(run, micro_batches=1):
    ends = [line["at"] for line in read_lines(run.folder / "timings.jsonl") if line["name"] == "step"]
    ends = ends[micro_batches - 1 :: micro_batches]
    return statistics.median(end - start for start, end in itertools.pairwise(ends))


def main(names):
    folder = workspace("step")
    build_miniature(FAMILY, folder / "model", favoured=tuple("ABCD"))  # never ends early, so both sides do equal work
    rows = {
        "video": [media.row("<video>Which?", videos=[path]) for path in five_films(folder)],
        "text": [media.row(f"{number} + 1?") for number in range(24)],
    }
    runs = {}
    for side in ("stock", "plugin"):
        env = MEDIA | {"OMNI_GRPO_CACHE_DIR": str(folder / "cold-cache")}
        shared = {"stock": side == "stock", "env": env, "extra": [str(PLUGINS / "timers.py")]}
        with start_server(folder / side, folder / "model", **shared | {"env": env | ENGINE_ENV}, **ENGINE) as server:
            for name in names:
                dataset = media.write_rows(folder / f"{name}.jsonl", rows[name])
                flags = WORKLOADS[name] | {"num_generations": GROUP, "beta": 0.04, "learning_rate": 1e-6}
                runs[name, side] = start_trainer(server, folder / side / name, dataset, **shared, **flags).finish()
                prompts, tokens, clips = server.take_prefills()
                print(
                    f"{name}, {side}: for a group vLLM prefills {GROUP * tokens / sum(prompts):.2f} prompts of "
                    f"{statistics.mean(prompts):.0f} tokens, and makes {GROUP * clips / len(prompts):.2f} tower passes"
                )
    table = []
    for name in names:
        run = runs[name, "plugin"]
        stock, ours = seconds_a_step(runs[name, "stock"]), seconds_a_step(run)
        phases = [statistics.median(run.column(f"omni/seconds/{phase}")[1:]) for phase in PHASES]
        table.append([name, *(f"{value:.2f}" for value in (stock, ours, stock / ours, *phases))])
        print(f"{name}: decodes in each step {run.column('omni/decodes')}; largest gap {max(run.column(GAP)):.0e}")
    print_table(["Workload", "Stock, s a step", "Plugin", "Ratio", *PHASES], table)


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
