"""Wraps ms-swift's weight sync: what to send, and proof that it arrived."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from accelerate.utils import is_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from swift.rlhf_trainers import rollout_mixin
from swift.rlhf_trainers.utils import add_base_layer_suffix_by_param_names

from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.host.families import family_of
from swift_omni_grpo.host.trainer.merging import merged_parts
from swift_omni_grpo.host.trainer.ranks import raise_together
from swift_omni_grpo.host.vllm.loading import ModelUpdate
from swift_omni_grpo.rollout.buckets import Named, bucket_bytes
from swift_omni_grpo.settings import Settings

_SPEECH = {"talker", "token2wav", "code2wav"}  # vLLM holds the thinker alone


def _plain(name: str) -> str:
    return name.replace("_checkpoint_wrapped_module.", "")


class _ColocatedEngine:
    """The same three steps as a server, on the engine in this process."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self.exclusive = contextlib.nullcontext()

    def begin(self, full: bool) -> None:
        engine, device = self._trainer.engine, self._trainer.accelerator.device
        receipts = self._settings.weight_receipts
        self._update = ModelUpdate(engine.inner_model, engine.engine.vllm_config, device, full=full, receipts=receipts)

    def send(self, tensors: list[Named], adapter: None = None) -> None:
        self._update.load(tensors)

    def commit(self, step: int) -> None:
        self._update.finish()


class WeightSync:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        colocated = trainer.vllm_mode == "colocate"
        # In server mode the other ranks only join the gathers.
        self._target: Any = _ColocatedEngine(trainer, settings) if colocated else trainer.vllm_client
        if trainer.vllm_client is not None:
            trainer.vllm_client.adapter_sink = self._send
        self._trained: set[str] = set()
        self._needs_everything = True
        self._error: OmniGRPOError | None = None
        self._bytes = 0

    def invalidate(self) -> None:
        """The next sync sends all weights, LoRA's base too."""
        self._needs_everything = True
        self._trainer.base_sync_done = False

    def note_trainable(self) -> None:
        """Called on every step, because a callback such as LISA's may unfreeze a layer for a while."""
        self._trained |= {_plain(name) for name, p in self._trainer.model.named_parameters() if p.requires_grad}

    def push(self, stock_sync: Callable[[], None]) -> dict[str, float]:
        """Run one sync on all ranks, and return its metrics. An error is raised on all of them."""
        trainer, started = self._trainer, time.perf_counter()
        adapter_only = trainer.rollout_enable_lora and trainer.base_sync_done
        partial = self._settings.partial_sync or adapter_only
        full = self._needs_everything or trainer.args.sleep_level == 2 or not partial
        self._error, self._bytes, self._needs_everything = None, 0, True
        with (
            self._target.exclusive if self._target else contextlib.nullcontext(),
            self._only(self._selection(full)),
            # Stock's repacks every layer and hides its errors; `commit` does it instead.
            mock.patch.object(rollout_mixin, "finish_vllm_weight_reload", lambda *args, **kwargs: None),
            self._reading_only(),
        ):
            self._attempt(lambda: self._target.begin(full))
            stock_sync()
            self._attempt(lambda: self._target.commit(trainer.state.global_step))
        raise_together(self._error)
        self._needs_everything = False
        return {"omni/sync_bytes": self._bytes, "omni/sync_seconds": time.perf_counter() - started}

    def collect(self, stock_collect: Callable[[list[str]], dict[str, Any]], names: list[str]) -> dict[str, Any]:
        """One gathered group. With adapters to merge it is sent from here, part by part, and nothing is left."""
        trainer = self._trainer
        if not self._adapted or trainer.rollout_enable_lora or trainer._is_fsdp2:  # which merges out of place itself
            return stock_collect(names)
        with contextlib.closing(merged_parts(trainer.model, names, bucket_bytes())) as parts:
            for part in parts:
                trainer._load_state_dict_to_vllm(stock_collect(part))
        return {}

    @property
    def _adapted(self) -> bool:
        """A quantised base has no fp32 copy to merge into, so it keeps ms-swift's way."""
        return is_peft_model(self._trainer.model) and not self._trainer.model.model_info.quant_method

    @contextlib.contextmanager
    def _reading_only(self) -> Iterator[None]:
        model, adapter_of = self._trainer.model, rollout_mixin.get_peft_model_state_dict

        def copied(*args: Any) -> dict[str, Any]:
            """A colocated vLLM keeps the tensors that it is given, and scales lora_B in place."""
            return {name: tensor.detach().clone() for name, tensor in adapter_of(*args).items()}

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(rollout_mixin, "get_peft_model_state_dict", copied))
            if self._adapted or self._trainer.rollout_enable_lora:  # ms-swift merges even to send an adapter
                stack.enter_context(mock.patch.dict(vars(model), merge_adapter=object, unmerge_adapter=object))
            yield

    def load(self, state_dict: dict[str, Any]) -> None:
        """One gathered group of parameters."""

        def send() -> None:
            tensors = list(state_dict.items())
            if self._trainer.rollout_enable_lora:
                names = self._trainer._get_vllm_param_names_for_mapping()
                tensors = list(add_base_layer_suffix_by_param_names(tensors, names))
            self._send(tensors)

        if state_dict:
            self._attempt(send)

    def _send(self, tensors: list[Named], adapter: dict[str, Any] | None = None) -> None:
        self._bytes += sum(tensor.nbytes for _, tensor in tensors)
        self._attempt(lambda: self._target.send(tensors, adapter))

    def _attempt(self, action: Callable[[], None]) -> None:
        """An error waits for the end of the sync: under ZeRO-3 the other ranks still need this one to gather."""
        if self._target is not None and self._error is None:
            try:
                action()
            except OmniGRPOError as error:
                self._error = error

    def _selection(self, full: bool) -> set[str]:
        model = self._trainer.model
        names = {_plain(name) for name, _ in model.named_parameters()}
        if family_of(model):
            names = {name for name in names if _SPEECH.isdisjoint(name.split("."))}
        if full:
            return names
        self.note_trainable()
        # A merged adapter changes its base layer. vLLM repacks a layer's experts as one, so they travel as one.
        modules = {_plain(name) for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
        changed = self._trained | modules
        modules |= {name.partition(".experts")[0] + ".experts" for name in changed if ".experts" in name}
        prefixes = tuple(f"{name}." for name in modules)
        return {name for name in names if name in self._trained or name.startswith(prefixes)}

    @contextlib.contextmanager
    def _only(self, names: set[str]) -> Iterator[None]:
        """Narrow ms-swift's parameter groups, so that ZeRO-3 does not even gather the rest."""
        trainer = self._trainer
        whole = trainer.parameter_groups, trainer.parameter_groups_no_lora
        narrowed = [([n for n in group if _plain(n) in names], no_lora) for group, no_lora in zip(*whole, strict=True)]
        kept = [pair for pair in narrowed if pair[0]]  # to ms-swift an empty group means everything
        trainer.parameter_groups, trainer.parameter_groups_no_lora = [p[0] for p in kept], [p[1] for p in kept]
        try:
            yield
        finally:
            trainer.parameter_groups, trainer.parameter_groups_no_lora = whole
