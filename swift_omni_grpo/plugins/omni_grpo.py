"""Pass this file to ms-swift with `--external_plugins`; it turns on all of swift-omni-grpo."""

from swift_omni_grpo import install

install()
