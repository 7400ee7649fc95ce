"""Faults in a colocated vLLM that serves SmolVLM. BENCH_FAULTS is {"fault": [first step, last step]}.

None changes a token.
"""

import json
import os

from torch.nn import functional

from swift_omni_grpo.utils.upstream import wrap

PLAN = json.loads(os.environ["BENCH_FAULTS"])
# Where the image's tokens begin and end in every prompt.
SHIFTS = {"positions from the image on": 5, "positions after the image": 69}
run = {}


def planted(fault):
    first, last = PLAN.get(fault, (0, 0))
    return first <= run["trainer"].state.global_step + 1 <= last


@wrap("swift_omni_grpo.backends.transformers.step:OmniGRPOTrainer.train")
def _(original, trainer, *args, **kwargs):
    run["trainer"], model = trainer, trainer.engine.inner_model
    worker = trainer.engine.engine.model_executor.driver_worker.worker
    forward, load, add_lora, kept = model.forward, model.load_weights, worker.add_lora, {}

    def shifted(input_ids, positions, **options):
        for start in (start for fault, start in SHIFTS.items() if planted(fault)):
            positions = positions + (positions >= start)
        return forward(input_ids, positions, **options)

    def stale_adapter(request):
        if not planted("stale layer"):
            kept.update({name: t.clone() for name, t in request.lora_tensors.items() if ".layers.15." in name})
        request.lora_tensors.update({name: tensor.clone() for name, tensor in kept.items()})
        return add_lora(request)

    def stale_load(weights):
        """The loader runs, and its work is undone."""
        layer = list(model.model.text_model.layers[15].parameters()) if planted("stale layer") else []
        before = [parameter.detach().clone() for parameter in layer]
        load(weights)
        for parameter, old in zip(layer, before, strict=True):
            parameter.data.copy_(old)

    model.forward, model.load_weights, worker.add_lora = shifted, stale_load, stale_adapter
    return original(trainer, *args, **kwargs)


@wrap("swift_omni_grpo.models.smolvlm:SmolVLM.vllm_fields")
def _(original, *args):
    """The images have 256 pixels a side, and a tile 512."""
    fields = original(*args)
    if run and planted("half the resolution"):
        fields["pixel_values"] = functional.interpolate(
            functional.avg_pool2d(fields["pixel_values"], 4), scale_factor=4
        )
    return fields
