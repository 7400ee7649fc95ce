"""Exports the weights from their TP, EP and PP shards through ms-swift's bridge, without modifying them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from mcore_bridge import GPTBridge
from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer

from swift_omni_grpo.backend import Send
from swift_omni_grpo.compute.towers import is_trained
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.weight_sync.adapters import as_base_layers
from swift_omni_grpo.weight_sync.buckets import Named, bucket_bytes, split
from swift_omni_grpo.weight_sync.merging import Rounding, adapted_layers, merged


def export(trainer: MegatronGRPOTrainer, send: Send, full: bool) -> float | None:
    """Pass the weights to `send`, and return the share of a merged adapter's update that rounding lost, if any.

    Every rank gathers every tensor.
    """
    if not (trainer.rollout_enable_lora and trainer.args.tuner_type == "lora"):
        with merged_on_export(trainer.bridge, trainer.unwrapped_models, rounding := Rounding()):
            _send_model(trainer, send, left_out=() if full else _frozen_towers(trainer))
        return rounding.take_share()
    if full:
        _send_model(trainer, send, left_out=())
        trainer.base_sync_done = True
    _send_adapter(trainer, send)
    return None


@contextlib.contextmanager
def merged_on_export(
    bridge: GPTBridge, models: list[torch.nn.Module], rounding: Rounding | None = None
) -> Iterator[None]:
    """Make the bridge read merged copies of the layers that have adapters.

    Decoder layers are copied one at a time, and the few other layers all at once.
    """
    convert_layer = bridge._set_layer_state

    def convert(layer: torch.nn.Module | None, *args: object, **kwargs: object) -> Any:
        with _all_merged(adapted_layers(layer, "") if layer else (), rounding):  # another stage's is None
            return convert_layer(layer, *args, **kwargs)

    others = (pair for model in models for pair in adapted_layers(model, "") if "decoder.layers." not in pair[0])
    with _all_merged(others, rounding), temporarily(bridge, _set_layer_state=convert):
        yield


@contextlib.contextmanager
def _all_merged(layers: Iterable[tuple[str, Any]], rounding: Rounding | None) -> Iterator[None]:
    with contextlib.ExitStack() as copies:
        for _, layer in layers:
            copies.enter_context(merged(layer, rounding))
        yield


def _frozen_towers(trainer: MegatronGRPOTrainer) -> tuple[str, ...]:
    """Return the name prefixes of the frozen towers' weights, from the pipeline's first stage, which holds them."""
    towers = getattr(trainer.unwrapped_models[0], "visual", None)
    held = {name: getattr(towers, own, None) for name, own in trainer.bridge.module_mapping.items()}
    frozen = [f"{name}." for name, tower in held.items() if tower is not None and not is_trained(tower)]
    return tuple(trainer.backend.gather([frozen])[0])


def _send_model(trainer: MegatronGRPOTrainer, send: Send, left_out: tuple[str, ...]) -> None:
    place = "cpu" if trainer.args.offload_bridge else None
    tensors = trainer.bridge.export_weights(trainer.unwrapped_models, target_device=place, skip_unsupported_export=True)
    for bucket in split((pair for pair in tensors if not pair[0].startswith(left_out)), bucket_bytes()):
        trainer.backend.tick()
        wrapped = as_base_layers(bucket, trainer._get_vllm_param_names_for_mapping, spec_of(trainer.template))
        send(wrapped if trainer.rollout_enable_lora else bucket, None)


def _send_adapter(trainer: MegatronGRPOTrainer, send: Send) -> None:
    client, stock = trainer.vllm_client, trainer.bridge.export_weights

    def copied(*args: object, **kwargs: object) -> Iterator[Named]:
        """Yield copies of the adapter, since a colocated vLLM keeps its tensors and scales lora_B in place."""
        return ((name, tensor.clone()) for name, tensor in stock(*args, **kwargs))

    with (
        temporarily(trainer.bridge, export_weights=copied),
        temporarily(client, adapter_sink=send) if client else contextlib.nullcontext(),
    ):
        trainer._move_adapter_to_vllm()
