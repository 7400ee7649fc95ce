"""Checks that a recipe's tools exist, find their columns, and have room for their results."""

import contextlib

from swift.template import Template

from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.tool_use import registry
from swift_omni_grpo.tool_use.scheduler import OmniTools
from swift_omni_grpo.tool_use.toolbox import chosen_names
from swift_omni_grpo.tools.doctor.datasets import Rows
from swift_omni_grpo.tools.doctor.findings import Check, attempt, error, warning
from swift_omni_grpo.tools.doctor.run_config import RunConfig


def check_tools(run: RunConfig, template: Template, rows: Rows, context: int | None) -> Check[Rows]:
    """Check a recipe with `omni_tools`, and return the rows with their tools described, as the model gets them.

    `context` is the most tokens that its vLLM takes, if that is known.
    """
    scheduler = OmniTools(template=template)
    if not run.args.use_vllm:
        yield error("tools-need-vllm", "ms-swift runs a scheduler only with vLLM.", "Add use_vllm: true.")
    media = dict.fromkeys(("images", "audios", "videos"))
    row = media | {name: value for name, value in next(iter(rows.values())).items() if value is not None}
    for name in chosen_names(run.settings):
        if name in registry.registered:
            yield from attempt("tool-column", registry.registered[name].columns_from, row)
    if context and context <= run.settings.tool_tokens + 2 * run.args.max_completion_length:
        yield warning(
            "tool-room",
            f"vLLM takes {context} tokens, and two turns with one result may need more, even without their prompt.",
            "Such a completion ends at its call. Raise vllm_max_model_len, or lower OMNI_GRPO_TOOL_TOKENS.",
        )
    described = dict(rows)
    for place, row in rows.items():
        with contextlib.suppress(Exception):  # the check of the rows meets it again, and names it
            scheduler.describe_tools(requests := [OmniSample.from_row(row).to_infer_request()])
            described[place] = row | {"messages": requests[0].messages}
    return described
