"""Records what a trainer asks its server for and how its loss is corrected, and can leave a layer out of its syncs."""

import json
import sys
from pathlib import Path

from triggers import FAULTS, RANK, fires

from swift_omni_grpo.utils.upstream import wrap

MEGATRON = "swift.megatron.trainers.grpo_trainer:MegatronGRPOTrainer"
TRAINER = MEGATRON if "megatron" in sys.argv[0] else "swift.rlhf_trainers:GRPOTrainer"


def record(name, value):
    with (FAULTS.parent / f"{name}.jsonl").open("a") as file:
        print(json.dumps(value), file=file)


@wrap("swift_omni_grpo.rollout.client:GuardedClient.generate")
def _(original, client, requests, *args):
    prompts = [request.messages[0]["content"] for request in requests]
    if len(set(prompts)) > 1 and (servers_faults := fires("kill-the-next-rollout")):
        Path(servers_faults).mkdir(exist_ok=True)
        Path(servers_faults, "generate").write_text("kill")
    outputs = original(client, requests, *args)
    tokens = [output.response.choices[0].token_ids for output in outputs]
    record("sampled", {"version": int(client.version.rpartition("-")[2]), "prompts": prompts, "tokens": tokens})
    return outputs


@wrap(f"{TRAINER}._apply_rollout_importance_sampling")
def _(original, trainer, log_ratio, mask):
    weights = original(trainer, log_ratio, mask)
    if trainer.backend.training:
        record(f"weights-{RANK}", {"step": trainer.backend.step + 1, "off": (weights[mask] - 1).abs().max().item()})
    return weights


@wrap("swift_omni_grpo.weight_sync.sender:WeightSync._send")
def _(original, sync, tensors, adapter):
    is_stale = fires("stale-layer", keep=True)
    original(sync, [(name, tensor) for name, tensor in tensors if not (is_stale and ".layers.1." in name)], adapter)
