"""The place from which the first release's notebook imports it."""

from swift_omni_grpo.utils.ports import free_port

__all__ = ["free_port"]
