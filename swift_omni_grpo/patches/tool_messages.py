"""Keeps a turn's tokens as they were sampled when a tool's result follows it."""

from typing import TYPE_CHECKING

from swift.template.utils import get_token_backed_response_ids

from swift_omni_grpo.patches import Original, wrapping

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs, Template


@wrapping("swift.template:Template._swift_prepare_inputs", "ms-swift 4.6", "it drops the overlap there too")
def one_end_marker(original: Original, template: "Template", inputs: "StdTemplateInputs") -> None:
    """A sampled turn that ends in its end marker gets a second one before a tool's result."""
    original(template, inputs)
    for before, message in zip(inputs.messages, inputs.messages[1:], strict=False):
        tokens, contexts = get_token_backed_response_ids(before["content"]), message["content"]
        marker = tokens and message["role"] == "tool" and template.tokenizer.added_tokens_decoder.get(tokens[-1])
        if marker and isinstance(contexts, list) and isinstance(contexts[0], str):
            contexts[0] = contexts[0].removeprefix(marker.content)
