"""Lets a generative reward model generate."""

from typing import TYPE_CHECKING

from swift_omni_grpo.patches import Original, wrapping

if TYPE_CHECKING:
    from swift.rewards.rm_plugin import DefaultRMPlugin
    from swift.template import Template
    from torch.nn import Module


@wrapping(
    "swift.rewards.rm_plugin:DefaultRMPlugin.__init__", "ms-swift 4.6", "it drops them", "modelscope/ms-swift#5539"
)
def reward_model_template(original: Original, plugin: "DefaultRMPlugin", model: "Module", template: "Template") -> None:
    """A reward model gets the trainer's template settings, and so the data set's other columns as model arguments."""
    template.remove_unused_columns, template.padding_free, template.sequence_parallel_size = True, False, 1
    original(plugin, model, template)
