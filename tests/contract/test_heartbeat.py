"""A heartbeat comes with every token, so it may not walk over the batch."""

from types import SimpleNamespace

from swift_omni_grpo.settings import Settings
from tests.support import media


def test_the_batch_is_listed_only_for_the_beats_that_are_sent(monkeypatch):
    from swift_omni_grpo.rollout.generation import Generation
    from swift_omni_grpo.server import service

    class Results(list):
        def __iter__(self):
            walks.append(len(self))
            return super().__iter__()

    walks, sent = [], []
    monkeypatch.setattr(service, "_HEARTBEAT", 3600)
    engine = SimpleNamespace(engine=None, template=SimpleNamespace(model_meta=None), use_async_engine=True)
    beat = service.EngineService(engine, None, SimpleNamespace(send=sent.append), Settings())._heartbeat
    generation = Generation(engine, [media.row("?")] * 3000, None, Settings(), beat)
    generation._results = Results(generation._results)
    for _ in range(3000):
        generation._heartbeat("generate", progressed=True)
        assert not generation._stalled()
    assert walks == [3000] and len(sent[0]["progress"]["unfinished"]) == 3000
