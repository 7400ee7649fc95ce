"""Fixes how and when ms-swift loads a data set, and how a data loader's workers end."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.upstream import resolve, wrap

if TYPE_CHECKING:
    from swift.arguments import BaseArguments
    from swift.dataset.loader import DatasetLoader
    from swift.pipelines.base import SwiftPipeline


@patch("swift.dataset.loader:DatasetLoader._load_dataset_path", "ms-swift 4.6", "solutions are read as text")
def solutions_as_typed(target: str) -> None:
    """pandas reads a CSV file's solution `007` as 7.0, and a number is put where the templates need text."""
    loader = resolve("swift.dataset.loader")

    @wrap(target)
    def _load(original: Original, self: "DatasetLoader", dataset_path: str, *args: object, **kwargs: object) -> Any:
        if not dataset_path.endswith(".csv"):
            return original(self, dataset_path, *args, **kwargs)
        names = ["solution", *(old for old, new in (self.columns or {}).items() if new == "solution")]
        read = functools.partial(loader.hf_load_dataset, converters=dict.fromkeys(names, str))
        with temporarily(loader, hf_load_dataset=read):
            return original(self, dataset_path, *args, **kwargs)

    @wrap("swift.dataset.preprocessor.core:history_to_messages")
    def _messages(original: Original, *args: object, **kwargs: object) -> Any:
        messages = original(*args, **kwargs)
        return [m | {"content": str(m["content"])} if isinstance(m["content"], int | float) else m for m in messages]


@patch("swift.pipelines.base:SwiftPipeline._set_seed", "ms-swift 4.6", "it checks the data first")
def data_before_weights(target: str, load: Callable[[Any], Any]) -> None:
    """The data are read after the weights, and a run that can fill no batch ends with exit code 0."""
    early: list[tuple[Any, Any]] = []

    @wrap(target)  # the first call of a pipeline once its arguments are complete
    def _first(original: Original, pipeline: "SwiftPipeline") -> None:
        if loaded := load(pipeline.args):
            early[:] = [(pipeline.args, loaded)]
        original(pipeline)

    @wrap("swift.arguments:BaseArguments.load_dataset")
    def _once(original: Original, args: "BaseArguments") -> Any:
        return early.pop()[1] if early and early[0][0] is args else original(args)


@wrapping("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers", "torch 2.11", "workers can ignore it")
def loaders_outlive_sigterm(original: Original) -> None:
    """torch raises in the trainer, wherever it is, once a data loader's worker dies of another process's SIGTERM."""

    def exit_on_the_trainers_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    original()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_on_the_trainers_signal, daemon=True).start()
