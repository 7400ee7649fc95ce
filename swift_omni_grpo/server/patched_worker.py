"""A vLLM worker extension that patches the worker on import. Unlike an entry point's, its failure stops the engine."""

from swift_omni_grpo.server.vllm_entry import patch_process
from swift_omni_grpo.settings import Settings

patch_process(Settings.load())


class PatchedWorker:
    """An empty extension, which makes each vLLM worker import this module."""
