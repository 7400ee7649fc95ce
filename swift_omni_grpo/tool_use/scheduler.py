"""Defines the multi-turn scheduler `omni_tools`, which runs on a server, in a trainer, and in `omni-grpo eval`."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

from swift.infer_engine.protocol import RequestConfig, RolloutInferRequest, RolloutOutput
from swift.rollout.multi_turn import MultiTurnScheduler
from swift.template import StdTemplateInputs
from swift.utils import remove_response

from swift_omni_grpo.records import failed_output
from swift_omni_grpo.rollout.generation import failure_from
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tool_use.results import KINDS
from swift_omni_grpo.tool_use.toolbox import Toolbox, check_setup
from swift_omni_grpo.tool_use.trajectory import Trajectory
from swift_omni_grpo.utils.deadline import in_background

if TYPE_CHECKING:
    from swift.infer_engine import GRPOVllmEngine

_MAX_TURNS = 4
Sample = Callable[[list[RolloutInferRequest], RequestConfig], list[RolloutOutput]]


class OmniTools(MultiTurnScheduler):
    """Lets the model call tools until it answers, or has had `max_turns` turns."""

    def __init__(
        self, infer_engine: "GRPOVllmEngine | None" = None, max_turns: int | None = None, **options: object
    ) -> None:
        super().__init__(infer_engine, max_turns or _MAX_TURNS, **options)
        self._template: Any = self._template or self.infer_engine.template
        self._settings = Settings.load()
        check_setup(self._template, self._settings)

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        self.describe_tools(requests)

    def describe_tools(self, requests: list[RolloutInferRequest]) -> None:
        """Describe each request's tools in its system message."""
        for request in requests:
            messages = list(request.messages)
            remove_response(messages)
            system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
            if (system := self._toolbox(request, self._prompt(request)).system_prompt(system)) is not None:
                messages.insert(0, {"role": "system", "content": system})
            request.messages = messages

    async def run(
        self, infer_request: RolloutInferRequest, request_config: RequestConfig, **options: object
    ) -> RolloutOutput:
        """Sample one completion on a server, where none waits for another's turn."""
        self.describe_tools([infer_request])
        trajectory = self._trajectory(infer_request)
        while trajectory.result is None:
            try:
                response = await self.infer_engine.infer_async(trajectory.request, request_config, **options)
                output = RolloutOutput(response=response)
            except Exception as error:
                if self.infer_engine.engine.errored:
                    raise
                output = failed_output(failure_from(error))
            await asyncio.wrap_future(in_background(functools.partial(trajectory.take, output), "tools"))
        return trajectory.result

    def run_batch(
        self,
        requests: list[RolloutInferRequest],
        first_turn_outputs: list[RolloutOutput],
        rollout_fn: Sample,
        request_config: RequestConfig,
        gather_fn: Callable[[list[bool]], list[bool]] = list,
        waiting: Callable[[], None] = lambda: None,
        **_: object,
    ) -> list[Any]:
        """Sample the later turns of a batch, in the place of ms-swift's `run_multi_turn`. All ranks must call it."""
        trajectories = going_on = list(map(self._trajectory, requests))
        outputs = first_turn_outputs
        while True:
            pairs = zip(going_on, outputs, strict=True)
            running = [in_background(functools.partial(one.take, output), "tools") for one, output in pairs]
            while wait(running, 0.5).not_done:  # the tools have the deadlines
                waiting()
            for one in running:
                one.result()
            going_on = [one for one in going_on if one.result is None]
            if not any(gather_fn([bool(going_on)])):
                return [one.result for one in trajectories]
            outputs = rollout_fn([one.request for one in going_on], request_config)

    def _trajectory(self, request: RolloutInferRequest) -> Trajectory:
        prompt = self._prompt(request)
        return Trajectory(self, request, prompt, self._toolbox(request, prompt))

    def _toolbox(self, request: RolloutInferRequest, prompt: dict[str, Any]) -> Toolbox:
        own = {"tools": request.tools, "chat_template_kwargs": request.chat_template_kwargs or {}}
        return Toolbox(self._template, self._settings, (request.data_dict or {}) | own | prompt)

    def _prompt(self, request: RolloutInferRequest) -> dict[str, Any]:
        """Return a request's messages and media as its template reads them, a form to which more media can be added."""
        media = [f"{kind}s" for kind in KINDS]
        inputs = StdTemplateInputs.from_dict({name: getattr(request, name) for name in ("messages", *media)})
        if self._template.model_meta.is_multimodal:
            self._template._replace_image_tags(inputs)
        system = [] if inputs.system is None else [{"role": "system", "content": inputs.system}]
        return {"messages": system + inputs.messages} | {name: getattr(inputs, name) for name in media}
