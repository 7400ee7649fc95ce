"""Adds `/omni/profile`, the route by which the doctor asks a server about itself.

The HTTP process answers alone, so a run on that server is not disturbed.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import psutil
from fastapi import Depends

from swift_omni_grpo.media import active_settings
from swift_omni_grpo.models.spec import config_parts, read_config
from swift_omni_grpo.tools.doctor.engine import engine_of
from swift_omni_grpo.tools.doctor.run_config import Arguments
from swift_omni_grpo.utils.processes import descendants
from swift_omni_grpo.utils.upstream import wrap

if TYPE_CHECKING:
    from swift.pipelines.infer.rollout import SwiftRolloutDeploy


FORMAT = 1
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts", "vocab_size")


@functools.cache
def add_profile_route() -> None:
    """Add the route to `swift rollout`. Call it after `guarded_server`, whose check of the API key it uses."""

    @wrap("swift.pipelines.infer.rollout:SwiftRolloutDeploy._register_rl_rollout_app")
    def _(original: Callable[..., None], deploy: "SwiftRolloutDeploy") -> None:
        original(deploy)
        media = functools.cache(lambda: active_settings.current(deploy.args.get_template()))

        @deploy.app.get("/omni/profile", dependencies=[Depends(deploy._require_api_key())])
        def profile(sync_port: int) -> dict[str, Any]:
            return {
                "format": FORMAT,
                "name": deploy.args.model_suffix,
                "model": model_of(deploy.args),
                "media": media(),
                "engine": asdict(engine_of(deploy.args)),
                "sync_port": holder_of(sync_port),
            }


def model_of(args: Arguments) -> dict[str, Any]:
    """Return the model's type and sizes, which must be equal for the trainer's weights to fit the server."""
    text = config_parts(read_config(args.model_dir))["text"]
    return {"model_type": args.model_type} | {name: text.get(name) for name in _SIZES}


def holder_of(port: int) -> str:
    """Return who listens on `port`: "nobody", "server" or "other". Binding it to find out could foil a sync."""
    listeners: list[Any] = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    holders = {listener.pid for listener in listeners if listener.laddr.port == port}
    if not holders:
        return "nobody"
    return "server" if holders & {os.getpid(), *(child.pid for child in descendants(os.getpid()))} else "other"
