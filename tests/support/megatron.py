"""Real `megatron rlhf` processes."""

from pathlib import Path

import torch

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.ports import free_port
from tests.support.runs import COLOCATE, PLUGIN, PROBES, Process, Trainer, child_environment
from tests.support.warm import warm_command

CPU_PATH = Path(__file__).with_name("cpu_path")
RECORDER = str(Path(PROBES).with_name("megatron_probes.py"))
TP_EP = {"ranks": 2, "tensor_model_parallel_size": 2, "expert_model_parallel_size": 2, "sequence_parallel": True}
PP = {"ranks": 2, "pipeline_model_parallel_size": 2}
OVERLAPPED = {"ranks": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}
# The set-up of modelscope/ms-swift#8035.
REPORTED = COLOCATE | {
    "padding_free": True,
    "importance_sampling_level": "sequence",
    "beta": 0.03,
    "moe_aux_loss_coeff": 1e-3,
    "moe_router_load_balancing_type": "aux_loss",
}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
LORA = {"tuner_type": "lora", "lr": 1e-2}


class MegatronTrainer(Trainer):
    def __init__(self, folder, model, family, dataset, *, env=None, ranks=1, command=None, **flags):
        self.output = folder / "run"
        recipe = recipes.for_megatron(recipes.trainer(model, family, dataset, self.output, free_port())) | {
            "external_plugins": [PROBES, RECORDER, PLUGIN],
            "reward_funcs": ["spread"],
            "num_generations": 2,
            "global_batch_size": 4,
            "max_completion_length": 6,
            "train_iters": 3,
            "log_rollout_offpolicy_metrics": True,
        }
        env = {"OMNI_GRPO_REWARD_TIMEOUT": 900, "NPROC_PER_NODE": ranks, "OMP_NUM_THREADS": 1} | (env or {})
        self.ranks, self.group_size = ranks, (recipe | flags)["num_generations"]
        Process.__init__(
            self, folder, "trainer", command or warm_command("rlhf", program="megatron"), recipe | flags, env
        )

    @classmethod
    def twice(cls, folder, model, family, dataset, **flags):
        """Learn from one rollout without the optimizations and then with them, and require equal gradients."""
        plugins = [PROBES, RECORDER, PLUGIN, str(Path(PROBES).with_name("megatron_twice.py"))]
        flags |= {"external_plugins": plugins, "train_iters": 2, "lr": 0.0, "clip_grad": 0}
        run = cls(folder, model, family, dataset, **flags).finish()
        for rank in range(run.ranks):
            stock, ours = (run.recorded(step, rank)["gradients"] for step in (1, 2))
            floor = 1e-4 * max(one.norm() for one in stock.values())  # a key's bias has only rounding for a gradient
            floors = {name: 0 if "lora_A" in name else floor for name in stock}
            errors = {
                name: (ours[name] - one).norm() / max(one.norm(), floors[name], 1e-30) for name, one in stock.items()
            }
            print(f"rank {rank}: {max(errors.values()):.1e}")
            assert floor > 0 and not {name: error for name, error in errors.items() if not error <= 1e-4}
        return run

    @staticmethod
    def environment():
        env = child_environment()
        return env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{CPU_PATH}"}

    def recorded(self, step, rank=0):
        """The step's "gradients", the parameters that it "changed", and the "clips" that each tower ran."""
        return torch.load(self.folder / f"step-{step}-rank-{rank}.pt")

    @property
    def steps(self):
        """A step that reuses a rollout logs no reward."""
        return [line for line in self.logged if "loss" in line]

    @property
    def step_numbers(self):
        return [int(fraction.split("/")[0]) for fraction in self.column("iteration")]
