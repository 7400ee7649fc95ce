"""Every `swift rlhf` example runs a step with a miniature swapped in."""

import pytest

from tests.support import examples
from tests.support.qwen3_5 import build_qwen3_5
from tests.support.runs import COLOCATE, GAP, PROBES, Trainer

GROUPS = {"qwen3_omni_moe": "qwen3", "qwen2_5_omni": "qwen2_5"}


def case(name):
    served = examples.load(name).values["vllm_mode"] == "server"
    marks = [pytest.mark.xdist_group(GROUPS[examples.RUNS[name][0]])] if served else []
    return pytest.param(name, marks=marks if name == "qwen3_omni_video" else [*marks, pytest.mark.exhaustive])


@pytest.mark.parametrize("name", [case(name) for name in examples.RUNS])
def test_an_example_runs_a_step(name, miniature, kinds, tmp_path, request):
    family, rows = examples.RUNS[name][0], examples.rows_for(name, kinds, tmp_path)
    env, flags = examples.shrunk(name)
    rewards = flags["reward_funcs"]
    # A miniature earns none of the recipe's rewards, so one more gives it a gradient.
    flags["reward_funcs"] = [*rewards, "spread"]
    flags["reward_weights"] = [*flags.get("reward_weights", [1] * len(rewards)), 1]
    flags["external_plugins"].append(PROBES)
    if flags["vllm_mode"] == "server":
        run = Trainer.on(request.getfixturevalue(f"{GROUPS[family]}_server"), tmp_path, rows, env=env, **flags)
    elif family == "qwen3_5":  # on a CPU, vLLM has its linear attention only in bf16, and cannot cache its state
        flags |= COLOCATE | {"torch_dtype": "bfloat16", "vllm_enable_prefix_caching": False}
        run = Trainer(tmp_path, build_qwen3_5(tmp_path / "model"), family, rows, env=env, **flags)
    else:
        run = Trainer(tmp_path, miniature(family), family, rows, env=env, **flags | COLOCATE)
    (step,) = run.finish().steps
    assert step["grad_norm"] > 0 and step[GAP] <= (0.05 if family == "qwen3_5" else 1e-4)
    assert all(0 <= step[f"rewards/{reward}/mean"] <= 1 for reward in rewards)
