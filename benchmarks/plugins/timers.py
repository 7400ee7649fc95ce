"""Times syncs, steps and checks in whichever process loads it, into timings.jsonl."""

import json
import sys
import time

import torch
from triggers import FAULTS

from swift_omni_grpo.utils.upstream import wrap


def record(name, value):
    with (FAULTS.parent / "timings.jsonl").open("a") as file:
        file.write(json.dumps({"name": name, "value": value, "at": time.time()}) + "\n")


def timed(name, path):
    @wrap(path)
    def _(original, *args, **kwargs):
        started = time.perf_counter()
        result = original(*args, **kwargs)
        record(name, time.perf_counter() - started)
        return result


timed("checksums", "swift_omni_grpo.weight_sync.buckets:_checksums")
if "rollout" in sys.argv[0]:

    @wrap("swift_omni_grpo.weight_sync.loading:ModelUpdate._load")
    def _(original, update, tensors):
        """The load itself is no check, so repeat it untraced and take the difference."""
        started = time.perf_counter()
        skipped = original(update, tensors)
        traced = time.perf_counter()
        with torch.no_grad():
            update._model.load_weights(iter(tensors))
        plain = time.perf_counter() - traced
        record("repeated load", plain)
        record("load tracing", traced - started - plain)
        return skipped

else:
    trainer = "swift.rlhf_trainers:GRPOTrainer" if "stock" in sys.argv[0] else "swift_omni_grpo:OmniGRPOTrainer"
    timed("sync", f"{trainer}._move_model_to_vllm")
    timed("step", f"{trainer}.training_step")
    timed("tokens and drift", "swift_omni_grpo.guards.parity:Parity.check")
    timed("tokens and drift", "swift_omni_grpo.guards.parity:Parity.scored")

    @wrap("swift.rlhf_trainers.vllm_client:VLLMClient.update_flattened_params")
    def _(original, client, metadata, buffer):
        record("bytes", buffer.nbytes)
        return original(client, metadata, buffer)

    @wrap("swift_omni_grpo.rollout.client:GuardedClient.generate")
    def _(original, client, *args):
        outputs, timing = original(client, *args), client.timeline._calls[-1]
        record("groups", [moment - timing.started for moment in timing.finished])
        return outputs

    @wrap("swift_omni_grpo.weight_sync.link:Link.broadcast")
    def _(original, link, buffer, timeout):
        record("bytes", buffer.nbytes)
        return original(link, buffer, timeout)
