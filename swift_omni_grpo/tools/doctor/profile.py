"""`/omni/profile`: what the doctor asks a server. The HTTP process answers alone, so a run on it is not disturbed."""

import functools
import os
from dataclasses import asdict
from typing import Any

import psutil
from fastapi import Depends

from swift_omni_grpo.media import active_settings
from swift_omni_grpo.models.spec import config_parts
from swift_omni_grpo.tools.doctor.vllm_support import config_of, engine_of
from swift_omni_grpo.utils.processes import descendants
from swift_omni_grpo.utils.upstream import wrap

FORMAT = 1
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts", "vocab_size")


@functools.cache
def add_profile_route() -> None:
    """It must follow `guarded_server`, whose key check it uses."""

    @wrap("swift.pipelines.infer.rollout:SwiftRolloutDeploy._register_rl_rollout_app")
    def _(original: Any, deploy: Any) -> None:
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


def model_of(args: Any) -> dict[str, Any]:
    """What must be equal for one side's weights to fit the other."""
    text = config_parts(config_of(args))["text"]
    return {"model_type": args.model_type} | {name: text.get(name) for name in _SIZES}


def holder_of(port: int) -> str:
    """Who listens on it: nobody, the server or another. Binding it to find out could foil a sync."""
    listeners: list[Any] = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    holders = {listener.pid for listener in listeners if listener.laddr.port == port}
    if not holders:
        return "nobody"
    return "server" if holders & {os.getpid(), *(child.pid for child in descendants(os.getpid()))} else "other"
