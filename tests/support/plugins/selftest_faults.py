"""One fault for each of the self-test's runs that no setting plants."""

import os

from swift_omni_grpo.tools.selftest.runs import RUN, TRAINED_TWICE
from swift_omni_grpo.utils.upstream import wrap

if os.environ[RUN] in TRAINED_TWICE:  # the kept prompt's gradient is lost
    wrap("swift_omni_grpo.compute.prefix_cache:PrefixCache._add")(lambda *_: None)
else:  # all syncs but the first go astray

    @wrap("swift_omni_grpo.weight_sync.sender:WeightSync._send")
    def _(send, sync, *part):
        if not sync._backend.step:
            send(sync, *part)
