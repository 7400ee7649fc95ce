"""What the server's calls leave behind: a failed update, and the turns of a scheduler."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from swift_omni_grpo.errors import ServerFault, SyncError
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
