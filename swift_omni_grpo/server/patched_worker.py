"""A worker extension whose import patches the worker. Unlike an entry point's, its failure stops the engine."""

from swift_omni_grpo.server.vllm_entry import patch_process

patch_process()


class PatchedWorker:
    pass
