"""Stock ms-swift on a CPU, for comparison: the plugin's CPU adaptations and gloo for NCCL, and no guard or fix.

A plugin for `swift rollout`; for training, run it as a script, since `swift rlhf` connects before it loads plugins.
"""

import contextlib
import sys

import torch
from swift.cli.main import parse_yaml_args

if __name__ == "__main__":
    arguments = sys.argv[1:]
    parse_yaml_args(arguments)  # the ENV block must come before the imports below

from swift.pipelines.infer import rollout
from swift.rlhf_trainers import vllm_client

from swift_omni_grpo.patches import cpu
from swift_omni_grpo.patches.families.smolvlm import smolvlm_template
from swift_omni_grpo.weight_sync.link import _Gloo

A_DAY = 86400  # NCCL has no deadline


class Communicator:
    def __init__(self, group, device=None):
        self.group, self.rank, self.device = group, group.rank, torch.device("cpu")
        self._gloo = _Gloo(group, "127.0.0.1", A_DAY)

    def broadcast(self, tensor, src, stream=None):
        self._gloo.broadcast(tensor, src, A_DAY)


class OnLoopback(rollout.WeightSyncWorkerExtension):
    def init_communicator(self, host, port, world_size):
        super().init_communicator("127.0.0.1", port, world_size)


def build_engine(real=rollout.GRPOVllmEngine, **options):
    options["engine_kwargs"]["worker_extension_cls"] = "stock_swift.OnLoopback"
    return real(**options)


rollout.GRPOVllmEngine = build_engine
for side in (rollout, vllm_client):
    side.PyNcclCommunicator, side.synchronize = Communicator, lambda *_: None
torch.cpu.device = contextlib.nullcontext
cpu.cpu_device_count()
cpu.adapt_vllm_to_cpu()
smolvlm_template()  # without which that model sees no image

if __name__ == "__main__":
    from swift.pipelines import rlhf_main

    rlhf_main(arguments)
