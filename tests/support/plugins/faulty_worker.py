"""vLLM's own CPU worker and scheduler, with places to inject a fault, and a record of what is prefilled."""

import json
import os

from triggers import FAULTS, fires, suffer
from vllm.v1.core.sched.scheduler import Scheduler as RealScheduler
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        (FAULTS.parent / "worker.pid").write_text(str(os.getpid()))
        model = self.get_model()
        load_weights = model.load_weights

        def faulty_load(weights):
            suffer(fires("load") or fires(f"load-rank-{self.rank}"))
            return load_weights(weights)

        model.load_weights = faulty_load
        if call := getattr(self, "omni_call", None):
            self.omni_call = lambda name, payload: suffer(fires(f"call-{name}")) or call(name, payload)

    def execute_model(self, step, *args, **kwargs):
        suffer(fires("generate") or fires("every-token", keep=True))
        prompts = [len(request.prompt_token_ids) for request in step.scheduled_new_reqs]
        if prefilled := sum(count for count in step.num_scheduled_tokens.values() if count > 1):
            clips = sum(map(len, step.scheduled_encoder_inputs.values()))
            with (FAULTS.parent / "prefills.jsonl").open("a") as file:
                print(json.dumps({"prompts": prompts, "tokens": prefilled, "clips": clips}), file=file)
        return super().execute_model(step, *args, **kwargs)


class Scheduler(RealScheduler):
    """Never admits a prompt that holds the armed token, as when its media can never fit."""

    def add_request(self, request):
        token = fires("never-admit", keep=True)
        if not token or int(token) not in request.prompt_token_ids:
            super().add_request(request)
