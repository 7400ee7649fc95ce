"""Loads a weight update into a vLLM model and accounts for every tensor, in server workers and in colocate mode."""

import os
import re
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.errors import SyncError
from swift_omni_grpo.models import spec_named
from swift_omni_grpo.utils.upstream import ACTIVE, resolve
from swift_omni_grpo.weight_sync.buckets import Named, listed
from swift_omni_grpo.weight_sync.load_tracer import LoadTracer

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


class ModelUpdate:
    """One weight update of a vLLM model, from its first tensor to `finish`."""

    def __init__(
        self, model: Any, vllm_config: "VllmConfig", device: torch.device, *, full: bool, load_reports: bool
    ) -> None:
        self._model, self._config, self._device = model, vllm_config, device
        self._full, self._load_reports = full, load_reports
        self._spec = spec_named(os.environ.get(ACTIVE))  # vLLM has names of its own, which change
        self._written: set[str] = set()
        self._samples: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        resolve("swift.pipelines.infer.rollout:_patch_full_weight_reload_loader")(model)

    def load(self, tensors: list[Named]) -> None:
        """Load `tensors`. With load reports on, raise SyncError if vLLM skips one that this worker should hold."""
        skipped = self._load(tensors)
        # vLLM before 0.32 knows Qwen3-Omni's experts only one by one, and skips transformers 5's fused tensors.
        fused = [(name, tensor) for name, tensor in skipped if self._spec.fused_experts.fullmatch(name)]
        if fused:
            skipped = [item for item in skipped if not self._spec.fused_experts.fullmatch(item[0])]
            skipped += self._load_one_by_one(fused)
        missed = [name for name, _ in skipped if self._belongs_here(name)]
        if missed and self._load_reports:
            raise SyncError(
                f"vLLM skipped {listed(missed)}: it has no parameter of that name. "
                "Check that both sides load the same model, with a vLLM that supports this transformers."
            )

    def finish(self) -> None:
        """Check that nothing is missing, then bring the new weights into their kernels' layout."""
        if self._full and self._load_reports and self._spec.syncs_every_parameter:
            parameters = self._model.named_parameters()
            unsent = [n for n, p in parameters if n not in self._written and p.numel() and not n.endswith("_scale")]
            if unsent:
                raise SyncError(f"A full sync brought nothing for {listed(unsent)}. Do both sides load the same model?")
        if self._load_reports and (stale := self._not_as_loaded()):
            raise SyncError(
                f"vLLM no longer holds what it loaded into {listed(stale)}. Does a plugin write to its model?"
            )
        # Sleep level 2 drops them with the weights. They are no buffers, so vLLM does not restore them either.
        for scratch in getattr(self._model, "deepstack_input_embeds", ()) if self._full else ():
            scratch.data.zero_()
        # Repacking is not idempotent, so a partial update must leave the other layers alone.
        owners = sorted({name.rpartition(".")[0] for name in self._written})
        layers = self._model if self._full else torch.nn.ModuleList(map(self._model.get_submodule, owners))
        repack = resolve("vllm.model_executor.model_loader.utils:process_weights_after_loading")
        with resolve("vllm.config:set_current_vllm_config")(self._config):
            repack(layers, self._config.model_config, self._device)

    def _not_as_loaded(self) -> list[str]:
        """Return the parameters whose sampled elements no longer equal what was loaded.

        They are read back because in half precision the log-probs would not show that one layer is stale.
        """
        pairs = [(now.float(), then.float()) for now, then in self._samples.values()]
        same = [torch.isclose(now, then, 0, 0, equal_nan=True).all().to(self._device) for now, then in pairs]
        verdicts = torch.stack(same).tolist() if same else []  # one wait for the device
        return [name for name, is_same in zip(self._samples, verdicts, strict=True) if not is_same]

    def _load_one_by_one(self, fused: list[Named]) -> list[Named]:
        """Load fused expert tensors one expert at a time, and return what was skipped.

        Tracing thousands of experts is slow. A full update has shown that each one loads, so a partial update traces
        only the first and the last, except with expert parallelism.
        """
        traces_all = self._full or self._config.parallel_config.enable_expert_parallel
        traced: list[Named] = []
        others: list[Named] = []
        for name, experts in fused:
            for index, expert in enumerate(experts):
                is_traced = traces_all or index in (0, len(experts) - 1)
                (traced if is_traced else others).extend(self._spec.expert_weights(name, index, expert))
        if others:
            self._copy(others)
        return self._load(traced)

    def _load(self, tensors: list[Named]) -> list[Named]:
        """Load `tensors` under the tracer, and return those that vLLM skipped."""
        with LoadTracer(self._model, tensors) as tracer:
            self._copy(tensors)
        self._written |= tracer.written
        self._samples |= tracer.samples
        return [item for item in tensors if item[0] not in tracer.loaded]

    def _copy(self, tensors: list[Named]) -> None:
        taken: list[str] = []

        def feed() -> Iterator[Named]:
            for name, tensor in tensors:
                taken.append(name)
                yield name, tensor

        try:
            with torch.no_grad():
                self._model.load_weights(feed())
        except Exception as error:
            where = f" at or just before {taken[-1]}" if taken else ""
            raise SyncError(f"vLLM's weight load raised{where}:\n{traceback.format_exc()}") from error

    def _belongs_here(self, name: str) -> bool:
        """Say whether vLLM holds this tensor here. Another worker may hold an expert, and a tower may be unbuilt."""
        if self._config.parallel_config.enable_expert_parallel and _ONE_EXPERT.search(name):
            return False
        parts = name.split(".")
        for child, module in self._model.named_children():
            if child in parts and type(module).__name__ == "StageMissingLayer":  # by a media limit of 0
                return False
            if child in parts and child in (getattr(self._model, "_tower_model_names", None) or ()):
                return not _is_cut_off(module, parts[parts.index(child) + 1 : -1])
        return True


def _is_cut_off(tower: Any, path: list[str]) -> bool:
    """Say whether `path` leads to one of a tower's last layers, which vLLM drops if no feature comes from them."""
    for part in path:
        if isinstance(tower, torch.nn.ModuleList) and part.isdigit() and int(part) >= len(tower):
            return True
        if (tower := getattr(tower, part, False)) is None:
            return True
    return False
