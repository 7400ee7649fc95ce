"""What the server's calls leave behind: a failed update, a failed rollout, and the turns of a scheduler."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from swift_omni_grpo.errors import ParityError, ServerFault, SyncError
from swift_omni_grpo.weight_sync import buckets


def test_an_update_with_a_failed_bucket_cannot_be_committed(monkeypatch):
    from swift_omni_grpo.weight_sync import receiver

    monkeypatch.setattr(receiver, "answer_stack_requests", mock.Mock())
    monkeypatch.setattr(receiver, "get_world_group", lambda: SimpleNamespace(rank=0))
    monkeypatch.setattr(receiver, "ModelUpdate", update := mock.Mock())
    monkeypatch.setattr(receiver, "Link", lambda *_: mock.Mock(device="cpu"))
    config = SimpleNamespace(parallel_config=SimpleNamespace(tensor_parallel_size=1))
    worker = receiver.Receiver(mock.Mock(vllm_config=config))
    worker.open_link("127.0.0.1", 1, 2, 1)
    entries, _ = buckets.pack([("weight", torch.ones(2))], torch.device("cpu"))
    update().load.side_effect = [None, None, SyncError("skipped")]

    worker.begin(full=True, load_reports=False)
    assert [worker.bucket(index, entries, None, 1) for index in range(2)] == [1, 1]
    worker.commit(["weight"] * 2)
    worker.begin(full=True, load_reports=False)
    with pytest.raises(SyncError):
        worker.bucket(0, entries, None, 1)
    with pytest.raises(ServerFault, match="a part of it failed"):
        worker.commit(["weight"])
    update().finish.assert_called_once()


def test_each_request_gets_its_own_turns():
    from swift.infer_engine import GRPOVllmEngine, RequestConfig

    from swift_omni_grpo.patches.rollout_server import recorded_turns
    from swift_omni_grpo.records import TURNS
    from swift_omni_grpo.rollout.turns import with_turns

    async def turn(token):
        await asyncio.sleep(0)
        result = mock.Mock(prompt_token_ids=[token], outputs=[mock.Mock(token_ids=[token + 1], routed_experts=None)])
        engine, inputs = mock.Mock(_get_logprobs=lambda *_: None), {"template_inputs": SimpleNamespace(images=[])}
        GRPOVllmEngine._create_chat_completion_response(engine, result, inputs, RequestConfig(return_details=True), "")

    async def two_turns(requests, *_, **__):
        await asyncio.gather(turn(requests[0]))  # in a task of its own, as in ms-swift's scheduler
        await turn(requests[0] + 2)
        return [SimpleNamespace(messages=[], rollout_infos={})]

    async def both():
        return await asyncio.gather(*(with_turns(SimpleNamespace(async_infer=two_turns), n, None) for n in (10, 20)))

    recorded_turns()
    turns = [output.rollout_infos[TURNS] for (output,) in asyncio.run(both())]
    assert [[one["prompt"] + one["sampled"] for one in own] for own in turns] == [
        [[10, 11], [12, 13]],
        [[20, 21], [22, 23]],
    ]


@pytest.mark.parametrize("error", [ServerFault("it died"), ParityError("other weights")])
def test_a_failed_rollout_reaches_the_other_ranks_and_only_a_server_fault_is_retried(error, tmp_path):
    from swift_omni_grpo import Settings
    from swift_omni_grpo.records import failure_of
    from swift_omni_grpo.rollout.rollouts import Rollouts
    from tests.support.backend import OneRank

    backend = OneRank(tmp_path, Settings(), step=0, phase=mock.MagicMock(), stop_if_preempted=mock.Mock())
    client = mock.Mock(generate=mock.Mock(side_effect=[error, []]))
    rollouts = Rollouts(backend, SimpleNamespace(replacements=SimpleNamespace(known={})), None, client)
    rollouts.sync, seen = mock.Mock(), []

    def rollout():
        seen.append(rollouts.generate([SimpleNamespace(messages=[])] * 2, None, []))
        return seen[-1]

    if isinstance(error, ServerFault):
        assert rollouts.from_server(rollout) == [] and rollouts.sync.call_count == 1
    else:
        with pytest.raises(ParityError, match="other weights"):
            rollouts.from_server(rollout)
    assert [failure_of(output).reason for output in seen[0]] == [str(error)] * 2
    assert client.reconnect.called == isinstance(error, ServerFault)
