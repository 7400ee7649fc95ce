"""Offers a row its tools, reads the model's calls in its own format, and answers them."""

import asyncio
import functools
import inspect
import json
import re
import traceback
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.errors import ConfigError, DeadlineExceeded, ToolError
from swift_omni_grpo.media import reading
from swift_omni_grpo.media.probe import encode
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import ToolCall
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tool_use import built_in, registry
from swift_omni_grpo.tool_use.results import KINDS, Item, as_plain_text, parts_of
from swift_omni_grpo.utils.deadline import background_loop, in_background
from swift_omni_grpo.utils.secrets import redact
from swift_omni_grpo.utils.wording import shorten, suggestion

if TYPE_CHECKING:
    from swift.template import Template

_MOST_CALLS = 4  # in one turn
_SHOWN = 300  # characters of the model's own words, in an error or a record


@dataclass
class Reply:
    """The answer to one call: its record, whose `result` is the message's text, and the media that this text places."""

    call: ToolCall
    media: list[Item] = field(default_factory=list)


def chosen_names(settings: Settings) -> list[str]:
    """Return the names of the tools that a run offers, or raise ConfigError for one that does not exist."""
    known = list(dict.fromkeys([*built_in.TOOLS, *registry.registered]))
    names = known if settings.tools is None else re.findall(r"[^\s,\[\]'\"]+", settings.tools)
    for name in names:
        if name not in known:
            hint = suggestion(name, known, f"The tools are {', '.join(known)}.")
            raise ConfigError(f"OMNI_GRPO_TOOLS names {name!r}, which is no tool. {hint} Load your own as a plugin.")
    return names


def check_setup(template: "Template", settings: Settings) -> None:
    """Raise ConfigError unless this model and these settings can run the chosen tools."""
    if template._agent_template is None or template.template_backend != "swift":
        raise ConfigError(
            f"omni_tools needs the model's tool-call format, and the template {template.template_meta.template_type} "
            "has none. Choose one, such as --agent_template hermes, and leave --template_backend at swift."
        )
    names = chosen_names(settings)
    # Spans are read by the media engine, and reach vLLM as the trainer's own encoding.
    can_fetch = reading.reads_for(template) and settings.equal_inputs
    fetching = [name for name in names if name not in registry.registered]
    if fetching and not can_fetch and (template.model_meta.is_multimodal or fetching == names):
        raise ConfigError(
            f"The tool {fetching[0]} needs a model whose media the plugin reads, with OMNI_GRPO_MEDIA_ENGINE and "
            "OMNI_GRPO_EQUAL_INPUTS on. Otherwise, name only tools of your own in OMNI_GRPO_TOOLS."
        )
    if settings.tool_deadline >= settings.stall_timeout:
        raise ConfigError("OMNI_GRPO_TOOL_TIMEOUT must be below OMNI_GRPO_STALL_TIMEOUT. Raise that one too.")


class Toolbox:
    """The tools of one row."""

    def __init__(self, template: "Template", settings: Settings, row: dict[str, Any]) -> None:
        """`row` has the prompt's messages, a list for each kind of media, and the data set's other columns."""
        self._template, self._deadline, self._row = template, settings.tool_deadline, row
        self._format = template.agent_template
        tools = built_in.RowMedia(template, row, settings.tool_tokens).tools() | registry.registered
        self.tools = {name: tools[name] for name in chosen_names(settings) if name in tools}

    def system_prompt(self, system: str | None) -> str | None:
        """Return `system` with the tools described in it. A row's own `tools` column is taken to describe them."""
        if not self.tools or self._row.get("tools"):
            return system
        described = [self._format.wrap_tool(tool.description()) for tool in self.tools.values()]
        if system and self._format._format_tools(described, "").strip() in system:  # a row that is sampled again
            return system
        system = self._template.template_meta.default_system if system is None else system
        return self._format._format_tools(described, system)

    def answer(self, text: str, turn: int) -> list[Reply]:
        """Run the calls in a turn's `text` at the same time, and return their replies. An answer has none."""
        text = text.rpartition("</think>")[2]
        try:
            calls, unread = self._format.get_toolcall(text), 0
        except Exception:  # its parsers take no care over what a model may write
            calls, unread = [], 1
        example = self._format._format_tool_calls([{"content": json.dumps({"name": "NAME", "arguments": {}})}])
        opening = re.findall(r"<[^>]+>|\S+", example)[0]
        running = [
            in_background(functools.partial(self._reply, ToolCall(turn, call.name, call.arguments)), "tool")
            for call in calls[:_MOST_CALLS]
        ]
        replies = [one.result() for one in running]  # each has its own deadline
        if len(calls) > _MOST_CALLS:
            replies.append(self._refused(ToolCall(turn), f"make at most {_MOST_CALLS} calls in a turn."))
        elif unread or text.count(opening) > len(calls):
            replies.append(self._refused(ToolCall(turn), "that call cannot be read. Follow the format that was given."))
        return replies

    def _reply(self, call: ToolCall) -> Reply:
        arguments, call.arguments = call.arguments, shorten(call.arguments, _SHOWN)
        try:
            if call.name not in self.tools:
                raise ToolError(f"there is no such tool. The tools are: {', '.join(self.tools) or 'none'}.")
            parts = list(parts_of(self._run(self.tools[call.name], arguments)))
            media = [part for part in parts if isinstance(part, Item)]
            self._require_usable(media)
        except ToolError as error:
            call.name = shorten(call.name, _SHOWN)
            return self._refused(call, str(error))
        except BaseException as error:  # a tool may even call sys.exit
            # The model is not told why, since an exception's text may hold a path or a key.
            call.result, call.outcome = "Error: the tool failed.", "failed"
            call.cause = redact(shorten(f"{type(error).__name__}: {error}", 1000))
            call.traceback = redact("".join(traceback.format_exception(error)))[-3000:]
            return Reply(call)
        texts = (f"<{part.kind}>" if isinstance(part, Item) else as_plain_text(part, self._template) for part in parts)
        call.result, call.media = "".join(texts), [item.kind for item in media]
        call.span = next((list(item.seconds) for item in media if item.seconds), None)
        return Reply(call, media)

    def _run(self, tool: registry.Tool, arguments: str) -> object:
        call = functools.partial(tool.function, **tool.validate(arguments), **tool.columns_from(self._row))
        if tool.name not in registry.registered:  # the media engine has deadlines of its own
            return call()
        is_async = inspect.iscoroutinefunction(tool.function)
        running = (
            asyncio.run_coroutine_threadsafe(call(), background_loop()) if is_async else in_background(call, "tool")
        )
        if not wait([running], self._deadline).done:
            if is_async:  # a thread can only be abandoned
                running.cancel()
            raise DeadlineExceeded(f"it did not finish within {self._deadline:g} s (OMNI_GRPO_TOOL_TIMEOUT)")
        return running.result()

    def _require_usable(self, media: list[Item]) -> None:
        """Raise unless the template can encode these media. That decodes them, once for all who ask."""
        if not media:
            return
        prompt = "".join(one["content"] for one in self._row["messages"] if isinstance(one["content"], str))
        for kind in {item.kind for item in media}:
            if spec_of(self._template).reads_media and kind not in spec_of(self._template).kinds:
                raise TypeError(f"it returned {kind}, which this model does not take")
            if prompt.count(f"<{kind}>") > len(self._row[f"{kind}s"]):
                raise ValueError(f"the prompt has a <{kind}> too many, where the tool's {kind} would be placed")
        row = {f"{kind}s": [item.source for item in media if item.kind == kind] for kind in KINDS}
        row |= {
            "messages": [{"role": "user", "content": ""}],
            "chat_template_kwargs": self._row["chat_template_kwargs"],
        }
        encode(self._template, row)

    def _refused(self, call: ToolCall, message: str) -> Reply:
        call.result, call.outcome = as_plain_text(f"Error: {shorten(message, _SHOWN)}", self._template), "bad"
        return Reply(call)
