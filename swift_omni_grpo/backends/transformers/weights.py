"""Exports the trainer's weights through ms-swift's own sync, without modifying them."""

import contextlib
from typing import Any

from accelerate.utils import is_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from swift.rlhf_trainers import GRPOTrainer, rollout_mixin

from swift_omni_grpo.backend import Send
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.weight_sync.adapters import as_base_layers
from swift_omni_grpo.weight_sync.buckets import bucket_bytes
from swift_omni_grpo.weight_sync.merging import Rounding, keeping_4bit_weights, merged_parts


class Weights:
    """Selects the weights that a sync needs: all that vLLM serves, or only those that training changes."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._trained: set[str] = set()

    def note_trainable(self) -> None:
        """Remember which parameters are trainable now.

        It runs on every step, because a callback such as LISA's may unfreeze a layer for a while.
        """
        self._trained |= {_plain(name) for name, p in self._trainer.model.named_parameters() if p.requires_grad}

    def export(self, send: Send, full: bool) -> float | None:
        """Pass the weights to `send`, and return the share of a merged adapter's update that rounding lost, if any."""
        trainer, model, client = self._trainer, self._trainer.model, self._trainer.vllm_client
        stock_collect, adapter_of = trainer._collect_state_dict_for_vllm, rollout_mixin.get_peft_model_state_dict
        # A quantised base has no fp32 copy to merge into, so it keeps ms-swift's way.
        adapted = is_peft_model(model) and not model.model_info.quant_method
        rounding = Rounding()

        def load(state_dict: dict[str, Any]) -> None:
            trainer.backend.tick()
            if state_dict:
                wrapped = as_base_layers(state_dict.items(), trainer._get_vllm_param_names_for_mapping, spec_of(model))
                send(wrapped if trainer.rollout_enable_lora else state_dict.items(), None)

        def collect(names: list[str], names_without_lora: list[str] | None) -> dict[str, Any]:
            """Return one gathered group of weights.

            If it has adapters to merge, it is sent from here, part by part, and the result is empty.
            """
            if not adapted or trainer.rollout_enable_lora or trainer._is_fsdp2:  # which merges out of place itself
                return stock_collect(names, names_without_lora)
            with contextlib.closing(merged_parts(model, names, bucket_bytes(), rounding)) as parts:
                for part in parts:
                    load(stock_collect(part, names_without_lora))
            return {}

        def copied(*args: object) -> dict[str, Any]:
            """Return a copy of the adapter, since a colocated vLLM keeps its tensors and scales lora_B in place."""
            return {name: tensor.detach().clone() for name, tensor in adapter_of(*args).items()}

        trainer.base_sync_done = trainer.base_sync_done and not full
        merges = adapted or (trainer.rollout_enable_lora and hasattr(model, "merge_adapter"))  # even to send an adapter
        with (
            temporarily(trainer, _load_state_dict_to_vllm=load, _collect_state_dict_for_vllm=collect),
            temporarily(trainer, **self._groups_of(self._selection(full))),
            # Stock's finish repacks every layer and hides its errors; the sync's commit does it instead.
            temporarily(rollout_mixin, get_peft_model_state_dict=copied, finish_vllm_weight_reload=_nothing),
            temporarily(model, **dict.fromkeys(("merge_adapter", "unmerge_adapter") if merges else (), _nothing)),
            keeping_4bit_weights(model),
            temporarily(client, adapter_sink=send) if client else contextlib.nullcontext(),
        ):
            GRPOTrainer._move_model_to_vllm(trainer, skip_async_check=True)
        return rounding.take_share()

    def _selection(self, full: bool) -> set[str]:
        model = self._trainer.model
        unserved = spec_of(model).unserved
        names = {_plain(name) for name, _ in model.named_parameters() if unserved.isdisjoint(name.split("."))}
        if full:
            return names
        self.note_trainable()
        # A merged adapter changes its base layer. vLLM repacks a layer's experts as one, so they travel as one.
        modules = {_plain(name) for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
        changed = self._trained | modules
        modules |= {name.partition(".experts")[0] + ".experts" for name in changed if ".experts" in name}
        prefixes = tuple(f"{name}." for name in modules)
        return {name for name in names if name in self._trained or name.startswith(prefixes)}

    def _groups_of(self, names: set[str]) -> dict[str, list[Any]]:
        """Return ms-swift's parameter groups narrowed to `names`, so that ZeRO-3 does not gather the rest."""
        whole = zip(self._trainer.parameter_groups, self._trainer.parameter_groups_no_lora, strict=True)
        narrowed = [([name for name in group if _plain(name) in names], no_lora) for group, no_lora in whole]
        kept = [pair for pair in narrowed if pair[0]]  # to ms-swift an empty group means everything
        return {"parameter_groups": [pair[0] for pair in kept], "parameter_groups_no_lora": [pair[1] for pair in kept]}


def _plain(name: str) -> str:
    return name.replace("_checkpoint_wrapped_module.", "")


def _nothing(*_: object, **__: object) -> None: ...
