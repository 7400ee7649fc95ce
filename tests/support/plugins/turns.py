"""Schedulers of two turns. A row's `second` column names the sound that its second turn brings."""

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


multi_turns["listen"] = Listen
