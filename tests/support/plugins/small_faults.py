"""Faults in a colocated vLLM that change no token. TEST_SMALL_FAULTS is {"fault": [[first step, last step], ...]}."""

import json
import os

from swift_omni_grpo.utils.upstream import replace, wrap

PLAN = json.loads(os.environ.get("TEST_SMALL_FAULTS", "{}"))
run = {}


def planted(fault):
    step = run["trainer"].state.global_step + 1
    return any(first <= step <= last for first, last in PLAN.get(fault, ()))


@wrap("swift_omni_grpo.backends.transformers.step:OmniGRPOTrainer.train")
def _(original, trainer, *args, **kwargs):
    run["trainer"], model = trainer, trainer.engine.inner_model
    load, positions = model.load_weights, model.get_mrope_input_positions
    layer = model.language_model.model.layers[-1]

    def stale_load(weights):
        """The loader runs, and its work is undone."""
        before = [parameter.detach().clone() for parameter in layer.parameters()]
        load(weights)
        for parameter, old in zip(layer.parameters(), before if planted("stale") else (), strict=False):
            parameter.data.copy_(old)

    def shifted(tokens, features):
        """From the first clip on, as in vLLM 0.23."""
        values, offset = positions(tokens, features)
        shift = int(planted("positions") and bool(features))
        values[:, min((feature.mm_position.offset for feature in features), default=0) :] += shift
        return values, offset + shift

    def stale_adapter(request):
        if not planted("stale adapter"):
            kept.update({name: t.clone() for name, t in request.lora_tensors.items() if ".layers.1." in name})
        request.lora_tensors.update({name: tensor.clone() for name, tensor in kept.items()})
        return add_lora(request)

    worker, kept = trainer.engine.engine.model_executor.driver_worker.worker, {}
    add_lora, worker.add_lora = worker.add_lora, stale_adapter
    model.load_weights, model.get_mrope_input_positions = stale_load, shifted
    return original(trainer, *args, **kwargs)


@wrap("swift_omni_grpo.models.qwen:QwenSpec.vllm_fields")
def _(original, *args):
    """The same number of frames, taken at half the rate."""
    fields = original(*args)
    if run and planted("rate") and "second_per_grid_ts" in fields:
        fields["second_per_grid_ts"] = fields["second_per_grid_ts"] * 2
    return fields


@wrap("swift_omni_grpo.weight_sync.sender:WeightSync.push")
def _(original, sync):
    """What waking from sleep level 2 leaves: new memory for all that was made as the model loaded, but its buffers."""
    if planted("sleep"):
        model = run["trainer"].engine.inner_model
        for tensor in (*model.parameters(), *model.deepstack_input_embeds):
            tensor.data.normal_()
        sync.invalidate()
    return original(sync)


if "bf16" in PLAN:  # DeepSpeed takes its dtype from --bf16, which transformers allows a CPU only without DeepSpeed
    replace("transformers.training_args:is_torch_bf16_gpu_available", lambda: True)
if "npu" in PLAN:
    replace("swift_omni_grpo.rollout.rollouts:is_torch_npu_available", lambda: True)
