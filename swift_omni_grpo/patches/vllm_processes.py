"""Fixes two races between vLLM's engine core and its workers."""

from typing import Any

from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.upstream import resolve, wrap

_RECHECK_MS = 1000


@wrapping("vllm.utils.network_utils:_get_open_port", "vLLM 0.23", "its workers meet through a file, as in 0.32")
def reserved_ports(original: Original, start_port: int | None = None, **options: int | None) -> int:
    """A worker binds its port long after vLLM found it free, and fails to start if Linux has handed it out since."""
    return original(start_port or resolve("vllm.envs:VLLM_PORT") or free_port(), **options)


@patch("vllm.distributed.device_communicators.shm_broadcast:SpinCondition", "vLLM 0.23", "it looks again, as 0.32 does")
def lost_wakeup(target: str) -> bool:
    """An idle worker waits without a deadline for a notification that can be dropped, and generation hangs."""
    module = resolve(target.partition(":")[0])
    if hasattr(module, "SHM_READER_RECHECK_INTERVAL_MS") or not hasattr(module, "SpinCondition"):
        return False

    @wrap(f"{target}.wait")
    def _(original: Original, condition: Any, timeout_ms: int | None = None) -> None:
        original(condition, _RECHECK_MS if timeout_ms is None else min(timeout_ms, _RECHECK_MS))

    return True
