"""The place from which the first release's notebook imports the demo's modules."""

from swift_omni_grpo.tools import demo

__path__ = demo.__path__
