"""Schedulers of two turns. A row's `second` column names the sound that its second turn brings."""

import copy

from swift.rewards import ORM, orms
from swift.rollout import MultiTurnScheduler, multi_turns
from triggers import fires


class Listen(MultiTurnScheduler):
    """It goes on after a turn that was cut, too. Text rows get a tool's result in place of a sound."""

    def check_finished(self, request, choice, turn):
        return turn > 1

    def step(self, request, choice, turn):
        if not (sound := request.data_dict.get("second")):
            request.messages.append({"role": "tool", "content": "42"})
            return {"infer_request": request}
        before = list(request.audios)
        request.messages.append({"role": "user", "content": "<audio>And this?"})
        request.audios = [*before, sound]
        told = fires("other-second-sound", keep=True) or sound  # what the trainer hears of
        return {"infer_request": request, "rollout_infos": {"audios": [*before, told]}}


class Split(multi_turns["thinking_tips_scheduler"]):
    """Each turn is a sample. Without a thinking template, ms-swift's own puts bare text among the messages."""

    def _build_messages(self, messages):
        return copy.deepcopy(messages)


class ByTrajectory(ORM):
    """ms-swift wants one reward for all samples of a trajectory."""

    def __call__(self, completions, request_id, **_):
        return [float(request_id.index(one)) for one in request_id]


multi_turns.update(listen=Listen, split=Split)
orms["by_trajectory"] = ByTrajectory
