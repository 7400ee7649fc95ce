"""Takes one good, one skipped and one more good step under each of DeepSpeed's optimizers, on a tiny model.

A process of its own, because DeepSpeed leaves a process group behind. Prints one JSON object.
"""

import json
import math
import os
import sys

import torch

from swift_omni_grpo.utils.ports import free_port

os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), GLOO_SOCKET_IFNAME="lo")
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", TORCHDYNAMO_DISABLE="1")

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
HALF = {"bf16": {"bf16": {"enabled": True}}, "fp16": {"fp16": {"enabled": True, "initial_scale_power": 4}}, "fp32": {}}
SET_UPS = {
    f"zero{stage}{'-offload' * bool(offload)}-{name}": half | {"zero_optimization": {"stage": stage} | offload}
    for stage in range(4)
    for offload in ([{}, OFFLOAD] if stage else [{}])
    for name, half in HALF.items()
}
SET_UPS["zero1-bf16-summed-in-fp32"] = SET_UPS["zero1-bf16"] | {"data_types": {"grad_accum_dtype": "fp32"}}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.tower = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, inputs, tower):
        hidden = self.always(inputs)
        return (self.tower(hidden) if tower else hidden).float().square().mean()


def probe(config):
    import deepspeed

    from swift_omni_grpo.backends.transformers import zero

    torch.manual_seed(0)
    model = Model()
    adam = torch.optim.AdamW(model.parameters(), lr=0.1)
    config = config | {"train_batch_size": 1, "gradient_clipping": 1.0, "zero_force_ds_cpu_optimizer": False}
    config["zero_optimization"] = config["zero_optimization"] | {"reduce_bucket_size": 64, "allgather_bucket_size": 64}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config)

    def backward(factor=1.0, tower=True):
        engine.backward(factor * engine(torch.ones(1, 4, dtype=model.always.weight.dtype), tower))
        return math.sqrt(zero.squares(engine).values.sum())

    def state():
        tensors = [getattr(p, "ds_tensor", p) for p in model.parameters()] + adam.param_groups[0]["params"]
        tensors += [torch.as_tensor(value) for entry in adam.state.values() for value in entry.values()]
        return [tensor.tolist() for tensor in tensors], zero.loss_scale(engine)

    result = {"ours": backward()}
    engine.step()
    result["theirs"], before = float(engine.get_global_grad_norm() or math.nan), state()
    zero.skip(engine, engine.step, spike := backward(3.0))  # finite, so DeepSpeed itself would apply it
    result["logged"] = float(engine.get_global_grad_norm()) == spike
    result["bad"] = backward(math.inf)
    zero.skip(engine, engine.step, result["bad"])
    result["untouched"], result["next"] = state() == before, backward(tower=False)
    engine.step()
    result["moved on"] = state() != before and all(tensor.isfinite().all() for tensor in adam.param_groups[0]["params"])
    return result


if __name__ == "__main__":
    from deepspeed.accelerator import get_accelerator

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    get_accelerator().is_fp16_supported = lambda: True  # slowly, on any processor
    results = {name: probe(config) for name, config in SET_UPS.items()}
    with open(sys.argv[1], "w") as file:
        json.dump(results, file)
