"""The vLLM worker extension of `swift rollout`, which answers every call with a result or an error."""

from typing import Any

from swift.pipelines.infer import rollout

from swift_omni_grpo.rollout.remote_errors import pack_error
from swift_omni_grpo.server.patched_worker import PatchedWorker
from swift_omni_grpo.weight_sync.link import CollectiveStuck
from swift_omni_grpo.weight_sync.receiver import Receiver


class RolloutWorker(rollout.WeightSyncWorkerExtension, PatchedWorker):
    """A worker extension that passes calls to a `Receiver`. vLLM mixes it into its worker, so it adds one method."""

    def omni_call(self, name: str, payload: dict[str, Any]) -> dict[str, Any]:
        if "_omni_receiver" not in vars(self):
            self._omni_receiver = Receiver(self)
        receiver = self._omni_receiver
        try:
            return {"rank": receiver.rank, "result": getattr(receiver, name)(**payload)}
        except Exception as error:
            # Raised, it would reach the engine without its traceback, and leave other workers' replies unread.
            return {"rank": receiver.rank, "error": pack_error(error, fatal=isinstance(error, CollectiveStuck))}
