"""Lets accelerate use torch's own FSDP2 on a CPU, and records each rank's all-gathers."""

import json

from accelerate import DistributedType, PartialState
from triggers import FAULTS, RANK

from swift_omni_grpo.utils.upstream import wrap


@wrap("accelerate.state:AcceleratorState.__init__")
def _(original, state, *args, fsdp_plugin=None, **kwargs):
    original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


@wrap("torch.distributed.fsdp._fully_shard._fsdp_param_group:foreach_all_gather")
def _(original, parameters, *args, **kwargs):
    with (FAULTS.parent / f"gathers-{RANK}.jsonl").open("a") as file:
        print(json.dumps(parameters[0]._param_fqn), file=file)
    return original(parameters, *args, **kwargs)
