"""A heartbeat comes with every token, so it may not walk over the batch."""

from types import SimpleNamespace

from swift_omni_grpo.settings import Settings
from tests.support import media


def test_a_heartbeat_lists_no_request_and_few_are_sent(monkeypatch):
    from swift_omni_grpo.server import stream

    class Unfinished(dict):
        def __iter__(self):
            walks.append(len(self))
            return super().__iter__()

    walks, sent = [], []
    monkeypatch.setattr(stream, "_HEARTBEAT", 3600)
    engine = SimpleNamespace(template=SimpleNamespace(model_meta=None))
    shared = stream.Stream(engine, Settings(), SimpleNamespace(poll=bool), lambda _, message: sent.append(message), str)
    shared.join(0, {"name": "a", "version": "v", "requests": [media.row("?")] * 3000, "config": {}})
    generation = shared.generation
    generation._unfinished = Unfinished(generation._unfinished)
    for _ in range(3000):
        generation._heartbeat("generate", progressed=True)
        assert not generation._stalled()
    assert not walks and len(generation._unfinished) == 3000 and [list(message) for message in sent] == [["progress"]]
