"""Faults on the trainer's side of a sync, in its passes, and in its save."""

import json
import math
import os

import torch
from triggers import FAULTS, RANK, fires, suffer


def in_the_next_training_pass(how):
    """At its first norm layer, under either trainer."""

    def hook(module, inputs, output):
        if type(module).__name__.endswith("RMSNorm") and output.requires_grad:
            handle.remove()
            if how == "infinite gradient":
                output.register_hook(lambda gradient: gradient + math.inf)
            else:
                suffer(how)

    handle = torch.nn.modules.module.register_module_forward_hook(hook)


def install():
    import swift.rlhf_trainers.vllm_client as stock_client
    from swift.trainers import SwiftMixin

    from swift_omni_grpo.rollout.client import GuardedClient
    from swift_omni_grpo.weight_sync.link import Link

    def before(owner, name, action):
        original = getattr(owner, name)

        def wrapped(*args, **kwargs):
            return None if action(*args, **kwargs) == "skip" else original(*args, **kwargs)

        setattr(owner, name, wrapped)

    def damage(client, buffer, index, entries, adapter):
        if fires("flip-byte"):
            buffer[entries[-1]["start"] + 5] ^= 0x10
        if fires("rename"):
            entries[-1]["name"] += "_renamed"
        return "skip" if index and fires("drop-bucket") else None

    def mid_sync(*args, **kwargs):
        suffer(fires("mid-sync"))

    before(GuardedClient, "_send_bucket", damage)
    before(Link, "broadcast", mid_sync)
    before(stock_client, "_broadcast_tensors_for_vllm_weight_sync", mid_sync)
    from swift_omni_grpo.backends.transformers.weights import Weights

    def compared(weights, send, full, export=Weights.export):
        """Notes each parameter that a sync alters."""
        model = weights._trainer.model
        before = {name: getattr(p, "ds_tensor", p).detach().clone() for name, p in model.named_parameters()}
        lost = export(weights, send, full)
        altered = [name for name, p in model.named_parameters() if not getattr(p, "ds_tensor", p).equal(before[name])]
        with (FAULTS.parent / f"altered-{RANK}.jsonl").open("a") as file:
            print(json.dumps(altered), file=file)
        return lost

    Weights.export = compared if os.environ.get("TEST_COMPARE_SYNCS") else Weights.export
    before(SwiftMixin, "_save", lambda *args, **kwargs: suffer(fires(f"save-rank-{RANK}")))
