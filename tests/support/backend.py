"""A Backend of one rank that trains nothing, for a feature that is tested apart from a run."""

from types import SimpleNamespace

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.utils.events import EventLog


class OneRank(Backend):
    rank, world_size, step, training, group_size, whole_groups = 0, 1, 6, True, 4, True
    args = SimpleNamespace(scale_rewards="none")

    def __init__(self, folder, settings, **others):
        vars(self).update(others, settings=settings, events=EventLog(folder))

    def gather(self, items):
        return items

    def save(self, *, keep_all=False):
        return f"out/checkpoint-{self.step}"
