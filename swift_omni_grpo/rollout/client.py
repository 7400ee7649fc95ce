"""Rank 0's client for the guarded servers. It takes the place of the one that ms-swift connected."""

import atexit
import functools
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from swift.infer_engine.protocol import RequestConfig, RolloutOutput
from swift.rlhf_trainers.utils import FlattenedTensorBucket, FlattenedTensorMetadata, chunk_list, peft_config_to_dict

from swift_omni_grpo.errors import ConfigError, ParityError, RecoveryFailed, ServerFault, SyncError
from swift_omni_grpo.media import active_settings
from swift_omni_grpo.media.settings import require_same
from swift_omni_grpo.rollout.connection import Connection
from swift_omni_grpo.rollout.remote_errors import RemoteError
from swift_omni_grpo.rollout.timeline import EngineTimeline
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils import notes
from swift_omni_grpo.utils.deadline import in_background
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.weight_sync import buckets
from swift_omni_grpo.weight_sync.link import CollectiveStuck, Link, abort_communicator

if TYPE_CHECKING:
    from peft import PeftConfig
    from swift.rlhf_trainers.vllm_client import VLLMClient
    from swift.template import Template

T = TypeVar("T")
OnFinished = Callable[[dict[int, list[RolloutOutput]]], object]  # takes outputs by the position of their request


class Server:
    """The HTTP connection and the weight link to one rollout server."""

    def __init__(self, url: str, host: str, port: int, settings: Settings, alive: Callable[[], None]) -> None:
        self.http = Connection(url, settings, alive)
        self._host, self._port, self._timeout = host, port, settings.sync_timeout
        self._link: Link | None = None
        self.status: dict[str, Any] = {}
        self.description: dict[str, Any] = {}

    def connect(self, device: torch.device) -> None:
        """Read the server's status and description, and open a new weight link to its workers."""
        if self._link is not None:
            self._link.close()
        self.status = self.http.status(self._timeout)
        self.description = self.call("describe")[0]  # a ServerFault if an engine is starting or has failed
        self.call("close_links")
        workers = self.status["workers"]
        link = {"port": self._port, "world_size": workers + 1, "timeout": self._timeout}
        opened = self.http.start("open_link", self._timeout, host="::" if ":" in self._host else "0.0.0.0", **link)
        self._link = Link(self._host, self._port, workers, workers + 1, device, self._timeout)
        opened()

    def call(self, name: str, **payload: Any) -> list[Any]:
        return self.http.call(name, self._timeout, **payload)

    def send(self, buffer: torch.Tensor, **bucket: Any) -> None:
        """Broadcast one packed bucket of weights, and check that every worker's load report counts all its tensors."""
        if self._link is None:
            raise ServerFault(f"There is no weight link to {self.http.name}")
        load_reports = self.http.start("bucket", self._timeout, timeout=self._timeout, **bucket)
        try:
            self._link.broadcast(buffer, self._timeout)
        except CollectiveStuck:
            raise
        except ServerFault as fault:
            try:
                load_reports()
            except ServerFault as account:  # the server knows more: which worker, and whether it is dead
                raise ServerFault(f"{account}. On the trainer: {fault}") from fault
            raise
        try:
            counts = [count for engine in load_reports() for count in engine]
        except RemoteError as error:
            raise SyncError(f"A weight load raised on {error}") from error
        sent, workers = len(bucket["entries"]), self.status["workers"]
        if counts != [sent] * workers:
            raise SyncError(f"{sent} tensors went to {workers} workers of {self.http.name}, which confirmed {counts}.")


class GuardedClient:
    """A client that syncs weights to all rollout servers and splits generation among them, with deadlines."""

    def __init__(
        self,
        stock: "VLLMClient",
        template: "Template",
        device: torch.device,
        settings: Settings,
        alive: Callable[[], None],
    ) -> None:
        atexit.unregister(stock.close_communicator)  # it has no deadline
        while stock.pynccl_comms:
            abort_communicator(stock.pynccl_comms.pop())
        addresses = zip(stock.base_urls, stock.hosts, stock.group_ports, strict=True)
        self.servers = [Server(url, host, port, settings, alive) for url, host, port in addresses]
        self.version: str | None = None
        self.adapter_sink: Callable[..., None] = self.send
        self._template, self._device, self._settings, self._alive = template, device, settings, alive
        self._run = uuid.uuid4().hex[:8]
        self._manifest: list[str] = []
        self._counts: list[Counter[str]] = []  # of the servers' media engines, one for each reply
        self.timeline = EngineTimeline()

    @property
    def quantizations(self) -> list[str | None]:
        return [server.description["quantization"] for server in self.servers]

    def connect(self) -> None:
        """Connect to every server, and check that its model type and media settings are the trainer's."""
        self.version = None
        for server in self.servers:
            server.connect(self._device)
            ours, theirs = self._template.model_meta.model_type, server.description["model_type"]
            if ours != theirs:
                raise ConfigError(f"The trainer's model is a {ours}, but {server.http.name} has a {theirs}.")
            if self._settings.media_check:
                require_same(active_settings.current(self._template), server.description["media"], server.http.name)

    def attach(self) -> None:
        """Connect for the first time, waiting for a restart if an engine has died since ms-swift's own handshake."""
        try:
            self.connect()
        except ServerFault as fault:
            logger.warning(f"{fault}\nWaiting up to {self._settings.recovery_timeout:g} s for it to return.")
            self.reconnect()

    def reconnect(self) -> None:
        """Wait until every server is healthy again, restarted by its supervisor or by the user, and connect."""
        seconds = self._settings.recovery_timeout
        give_up = time.monotonic() + seconds
        while True:
            try:
                for server in self.servers:
                    server.http.status(patience=min(5, seconds))
                return self.connect()
            except ServerFault as fault:
                if reason := notes.Notes.of_launcher().read(notes.SERVER_GONE):
                    raise RecoveryFailed(f"{reason}: {fault}") from fault
                if time.monotonic() > give_up:
                    raise RecoveryFailed(
                        f"It was not back within {seconds:g} s (OMNI_GRPO_RECOVERY_TIMEOUT): {fault}"
                    ) from fault
            self._alive()
            time.sleep(1)

    def begin(self, full: bool) -> None:
        """Open a weight update on every server."""
        base, self.version, self._manifest = self.version, None, []
        self._each(
            lambda server: server.call("begin", base=base, full=full, load_reports=self._settings.weight_receipts)
        )

    def send(self, tensors: list[buckets.Named], adapter: dict[str, Any] | None = None) -> None:
        """Send named tensors in buckets, or in one if they are a LoRA adapter with the config `adapter`."""
        for part in [tensors] if adapter else buckets.split(tensors, buckets.bucket_bytes()):
            entries, buffer = buckets.pack(part, self._device)
            self._manifest.append(entries[0]["name"])
            self._send_bucket(buffer, index=len(self._manifest) - 1, entries=entries, adapter=adapter)

    def _send_bucket(self, buffer: torch.Tensor, **bucket: object) -> None:
        # In turn: NCCL may deadlock when one device serves several communicators at once.
        for server in self.servers:
            server.send(buffer, **bucket)

    def commit(self, step: int) -> None:
        """Finish the weight update on every server, under a version named after `step`."""
        version = f"{self._run}-step-{step}"
        self._each(lambda server: server.call("commit", version=version, manifest=self._manifest))
        self.version = version

    def generate(
        self, requests: Sequence[Any], config: RequestConfig, suppressed: list[int], on_finished: OnFinished = len
    ) -> list[RolloutOutput]:
        """Split the requests among the servers, and return their outputs in order.

        `on_finished` gets those of each group as it finishes, and is called at least once a second.
        """
        shares = dict(zip(self.servers, chunk_list(list(range(len(requests))), len(self.servers)), strict=True))
        payload = {"config": asdict(config), "version": self.version, "suppressed": suppressed}
        outputs: dict[int, list[RolloutOutput]] = {}

        def take(server: Server, groups: list[dict[str, Any]]) -> None:
            if stale := {group["version"] for group in groups} - {self.version}:
                raise ParityError(f"{server.http.name} sampled from the weights {stale}, not from {self.version}.")
            timing.finished += [time.perf_counter()] * len(groups)
            numbered = [(shares[server][at], own) for group in groups for at, own in group["outputs"]]
            finished = {at: list(map(RolloutOutput.model_validate, own)) for at, own in numbered}
            outputs.update(finished)
            on_finished(finished)

        def ask(server: Server) -> None:
            own, patience = [asdict(requests[at]) for at in shares[server]], self._settings.stall_timeout
            counts = server.http.generate(patience, functools.partial(take, server), requests=own, **payload)
            self._counts.extend(map(Counter, counts))

        with self.timeline.generating(len(requests)) as timing:
            self._each(ask)
        return [output for at in range(len(requests)) for output in outputs[at]]

    def take_counts(self) -> Counter[str]:
        """Return the counters of the servers' media engines, and reset them."""
        counts, self._counts = self._counts, []
        return sum(counts, Counter[str]())

    def _each(self, action: Callable[[Server], T]) -> list[T]:
        if len(self.servers) == 1:
            return [action(self.servers[0])]
        futures = [in_background(functools.partial(action, server), "server call") for server in self.servers]
        wait(futures)  # each has its own deadline
        return [future.result() for future in futures]

    # What ms-swift's trainer calls on its client.

    def get_engine_type(self) -> None:
        status = self.servers[0].status
        self.use_async_engine = status["engine_type"] == "AsyncLLMEngine"
        self.enable_multi_turn, self.use_gym_env = status["enable_multi_turn"], status["use_gym_env"]
        self.enable_lora = status["enable_lora"]

    def get_model_state_keys(self) -> list[str]:
        return self.servers[0].call("parameter_names")[0]

    def update_adapter_param(self, peft_config: "PeftConfig", lora_params: dict[str, torch.Tensor]) -> None:
        self.adapter_sink(list(lora_params.items()), peft_config_to_dict(peft_config))

    def update_adapter_flattened_param(
        self, peft_config: "PeftConfig", metadatas: list[FlattenedTensorMetadata], flattened_tensor: torch.Tensor
    ) -> None:
        bucket = FlattenedTensorBucket(metadata=metadatas, flattened_tensor=flattened_tensor)
        self.update_adapter_param(peft_config, bucket.reconstruct_tensors())

    def _part_of_connect_or_commit(self) -> None:
        """Do nothing: the server does these steps in a connect or commit, so that nothing is served in between."""

    process_weights_after_loading = reset_prefix_cache = _part_of_connect_or_commit
    reset_encoder_cache = reset_mm_cache = _part_of_connect_or_commit
