"""What the self-test does on GPUs, which no run here shows."""

import pytest

from swift_omni_grpo.tools.selftest.checks import CHECKS, Failed
from swift_omni_grpo.tools.selftest.runs import Outcome, Runner


def test_gpus_get_their_own_precision_and_devices(tmp_path):
    runner = Runner(tmp_path, ["2", "5"], "bfloat16", [])
    colocate, server, ranks = map(runner.recipe, ("colocate", "server", "ranks"))
    assert (colocate["sleep_level"], colocate["use_cpu"], colocate["bf16"]) == (2, False, True)
    assert not {"TORCHDYNAMO_DISABLE", "VLLM_ENABLE_V1_MULTIPROCESSING"} & set(server["ENV"])
    assert (server["ENV"]["CUDA_VISIBLE_DEVICES"], server["ENV"]["OMNI_GRPO_SERVER_DEVICES"]) == ("2", "5")
    assert ranks["ENV"]["CUDA_VISIBLE_DEVICES"] == "2,5" and "ddp_backend" not in ranks


def test_what_cannot_run_has_its_reason(tmp_path):
    reasons = list(map(Runner(tmp_path, ["0"], "bfloat16", []).skip_reason, ("colocate", "server", "megatron")))
    assert reasons == [None, "it needs two GPUs", "transformer_engine cannot be imported"]


@pytest.mark.parametrize(("slept", "gap", "cause"), [(False, 1e-3, "was awake"), (True, float("nan"), "The gaps")])
def test_the_sleep_check_fails_on_an_engine_that_stays_awake_or_wakes_damaged(slept, gap, cause):
    (check,) = [check for check in CHECKS if check.needs_gpu]
    with pytest.raises(Failed, match=cause):
        check.judge(Outcome([{"omni/logprob_gap": gap, "grad_norm": 1}] * 3, {"slept": slept}, None), "bfloat16")
