"""Samples the groups whose question has "Endless" after the others, and for 900 tokens."""

from dataclasses import replace

from swift_omni_grpo.utils.upstream import wrap


@wrap("swift_omni_grpo.rollout.client:GuardedClient.generate")
def _(original, client, requests, config, suppressed, on_finished):
    count = sum("Endless" not in request.messages[0]["content"] for request in requests)
    first = original(client, requests[:count], config, suppressed, on_finished)
    endless = replace(config, max_tokens=900), list(range(256, 266))
    return first + original(client, requests[count:], *endless, lambda _: on_finished({}))
