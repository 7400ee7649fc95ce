"""Real `swift` processes: servers, trainers, and what they leave behind."""

import contextlib
import json
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests
from packaging.version import Version

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import Child, swift_command
from tests.support.warm import warm_command

ROOT = Path(__file__).parents[2]
PLUGIN = str(ROOT / "plugins" / "omni_grpo.py")
PROBES = str(Path(__file__).parent / "plugins" / "probes.py")
MEDIA = {"FPS_MAX_FRAMES": 10, "IMAGE_MAX_TOKEN_NUM": 16}
# vLLM's default: its engine core and each worker in a process of its own.
PROCESSES_AS_ON_A_GPU = {"VLLM_ENABLE_V1_MULTIPROCESSING": 1}
# vLLM's second model runner, with its kernels in Triton's interpreter. From 0.32 it is the default on GPUs.
_HAS_IT = Version(versions.installed("vllm") or "0") >= Version("0.32")
SECOND_RUNNER = {"VLLM_USE_V2_MODEL_RUNNER": 1, "TRITON_INTERPRET": 1} if _HAS_IT else {}
GAP = "rollout_correction/log_ppl_abs_diff"
LARGE = pytest.mark.xdist_group("large")  # two of these at once do not fit in 20 GB


def wait_for(condition, seconds, what):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return value


def slow(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def child_environment():
    paths = {"PYTHONPATH": f"{ROOT}:{Path(PROBES).parent}", "PYTHONDONTWRITEBYTECODE": ""}  # or each compiles it anew
    return recipes.clean_environment() | paths


class Process:
    """A command run from a recipe, with its log beside the recipe."""

    environment = staticmethod(child_environment)

    def __init__(self, folder, name, command, recipe, env):
        folder.mkdir(parents=True, exist_ok=True)
        recipe["ENV"] = recipe["ENV"] | MEDIA | {"TEST_FAULTS": str(folder / "faults")} | (env or {})
        if "vllm_enforce_eager" in recipe:  # an engine; the variable counts in GB, and clearing one takes seconds
            recipe["ENV"]["VLLM_CPU_KVCACHE_SPACE"] = None
            recipe["vllm_engine_kwargs"] = (recipe.get("vllm_engine_kwargs") or {}) | {"kv_cache_memory_bytes": 1 << 27}
        recipe["ENV"] = {name: value for name, value in recipe["ENV"].items() if value is not None}
        recipe = {key: value for key, value in recipe.items() if value is not None}
        self.folder, self._log = folder, folder / f"{name}.log"
        self._command = [*command, str(recipes.write(folder / f"{name}.yaml", recipe))]
        self._env = self.environment()
        self.start()

    def start(self):
        self.child = Child(self._command, env=self._env, log=self._log, cwd=self.folder)

    def inject(self, name, value=""):
        """Arm one of the faults in plugins/probes.py."""
        (self.folder / "faults").mkdir(exist_ok=True)
        (self.folder / "faults" / name).write_text(str(value))

    def disarm(self, name):
        (self.folder / "faults" / name).unlink(missing_ok=True)

    def armed(self, name):
        return (self.folder / "faults" / name).exists()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def running(self):
        return self.child.process.poll() is None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.stop()


class Server(Process):
    def __init__(self, folder, model, family, *, supervised=False, env=None, engine=None, prefix=(), **flags):
        self.model, self.family = model, family
        self.port, self.sync_port = flags.get("port") or free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers = {"Authorization": f"Bearer {flags['api_key']}"} if "api_key" in flags else {}
        recipe = recipes.server(model, family, self.port) | {"external_plugins": [PLUGIN, PROBES]} | flags
        recipe["vllm_engine_kwargs"] = recipe["vllm_engine_kwargs"] | (engine or {})
        command = [sys.executable, "-m", "swift_omni_grpo", "serve"] if supervised else swift_command("rollout")
        super().__init__(folder, "server", [*prefix, *command], recipe, env)

    def health(self):
        try:
            return requests.get(f"{self.url}/health", timeout=1).status_code
        except requests.RequestException:
            return None

    def status(self):
        return requests.get(f"{self.url}/omni/status", headers=self.headers, timeout=5).json()

    def ready(self):
        wait_for(lambda: self.health() == 200 or not self.running, 400, "the server")
        assert self.running, self.log[-4000:]
        return self

    def worker(self):
        """The process that holds the model."""
        return psutil.Process(int((self.folder / "worker.pid").read_text()))

    def take_prefills(self):
        """Since the last call: the requests' prompt lengths, the tokens prefilled, and the towers' passes."""
        steps = read_lines(path := self.folder / "prefills.jsonl")
        path.unlink(missing_ok=True)
        prompts = [length for step in steps for length in step["prompts"]]
        return prompts, sum(step["tokens"] for step in steps), sum(step["clips"] for step in steps)

    def front(self):
        """The process that holds the HTTP port."""
        listens = lambda p: any(c.laddr.port == self.port and not c.raddr for c in p.net_connections("tcp"))  # noqa: E731
        return next(filter(listens, self.child.members()))

    @property
    def flags(self):
        return recipes.attached(self.port, self.sync_port)


COLOCATE = recipes.VLLM | {"use_vllm": True, "vllm_mode": "colocate"}
FAULTY = {"external_plugins": [PROBES, PLUGIN, str(Path(PROBES).with_name("small_faults.py"))]}
TURNS = {"external_plugins": [PROBES, str(Path(PROBES).with_name("turns.py")), PLUGIN]}
SCHEDULER = TURNS | {"multi_turn_scheduler": "listen", "max_turns": 2}
ONE_PASS_OVER_ALL_KINDS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
LORA = {"tuner_type": "lora", "learning_rate": 1e-2, "lora_dropout": 0.0}


class Trainer(Process):
    def __init__(self, folder, model, family, dataset, *, env=None, ranks=1, command=None, **flags):
        self.output = folder / "run"
        recipe = recipes.trainer(model, family, dataset, self.output, free_port()) | {
            "external_plugins": [PROBES, PLUGIN],
            "reward_funcs": ["spread"],
            "num_generations": 2,
            "per_device_train_batch_size": 4,
            "max_completion_length": 6,
            "max_steps": 3,
            "log_rollout_offpolicy_metrics": True,
            "save_strategy": "no",
        }
        recipe["dataset"] = list(map(str, dataset)) if isinstance(dataset, list) else recipe["dataset"]
        env = {"OMNI_GRPO_REWARD_TIMEOUT": 900} | (env or {})  # a pause sleeps inside a reward
        if ranks > 1:
            env = {"NPROC_PER_NODE": ranks, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1} | env
            recipe["ddp_backend"] = "gloo"
        if "deepspeed" in flags:
            recipe["use_cpu"] = False
        self.ranks, self.group_size = ranks, (recipe | flags)["num_generations"]
        command = command or (swift_command if "TRITON_INTERPRET" in env else warm_command)("rlhf")
        super().__init__(folder, "trainer", command, recipe | flags, env)

    @classmethod
    def on(cls, server, folder, dataset, **flags):
        """The server may still be starting: `swift rlhf` waits for it."""
        return cls(folder, server.model, server.family, dataset, **server.flags | flags)

    def exit_code(self, seconds=400):
        try:
            wait_for(lambda: not self.running, seconds, "the trainer")
        finally:
            self.child.stop()
        return self.child.process.returncode

    def finish(self, seconds=400):
        assert self.exit_code(seconds) == 0, self.log[-6000:]
        return self

    def fail(self):
        assert self.exit_code() != 0, self.log[-6000:]
        return self

    def pause_after_rollout(self, step):
        self.inject(f"reward-rank-0-step-{step}", "pause")

    @contextlib.contextmanager
    def paused(self):
        """Entered once the trainer has reached its pause, so that a fault lands in a known step."""
        marker = self.folder / "faults" / "paused"
        wait_for(lambda: marker.exists() or not self.running, 500, "the pause")
        assert self.running, self.log[-6000:]
        yield
        marker.unlink()

    def reach(self, step):
        wait_for(lambda: len(self.steps) >= step or not self.running, 400, f"step {step}")
        assert self.running, self.log[-6000:]

    @property
    def logged(self):
        return read_lines(self.output / "logging.jsonl")

    @property
    def steps(self):
        return [line for line in self.logged if "loss" in line and "reward" in line]

    def rewarded(self, rank=0):
        """What the reward saw in each rollout: its "step", "prompts" as [text, videos, audios], and "tokens"."""
        rollouts = {}
        for number, call in enumerate(read_lines(self.folder / f"rewarded-{rank}.jsonl")):
            # An overlapped rollout is scored in parts, which are joined here in the order in which they came.
            rollout = rollouts.setdefault(call.pop("part_of", None) or number, call | {"prompts": [], "tokens": []})
            rollout["prompts"] += call["prompts"]
            rollout["tokens"] += call["tokens"]
        return list(rollouts.values())

    @property
    def quarantined(self):
        return read_lines(self.output / "omni_grpo" / "quarantine.jsonl")

    def column(self, name):
        return [step[name] for step in self.steps]

    def events(self, kind):
        return [line for line in read_lines(self.output / "omni_grpo" / "events.jsonl") if line["event"] == kind]

    @property
    def step_numbers(self):
        return [int(fraction.split("/")[0]) for fraction in self.column("global_step/max_steps")]

    def tied(self, step):
        """Whether each group of the step drew one completion only. Their advantages then cancel."""
        tokens = []
        for rank in range(self.ranks):
            # The last one counts: an evaluation comes before the step's own rollout.
            tokens += {rollout["step"]: rollout["tokens"] for rollout in self.rewarded(rank)}[step]
        return all(sample == tokens[index - index % self.group_size] for index, sample in enumerate(tokens))

    def assert_gradients(self):
        """Every step has a gradient, but for a tie, which a miniature draws by chance in about one step of 100."""
        for step, norm in zip(self.step_numbers, self.column("grad_norm"), strict=True):
            assert norm > 0 or (norm == 0 and self.tied(step)), f"step {step} has a gradient norm of {norm}"

    def assert_on_policy(self, steps):
        """Every step ran once, moved the weights if its samples could, and sampled from them."""
        assert self.step_numbers == list(steps)
        self.assert_gradients()
        assert max(self.column("grad_norm")) > 0
        assert max(self.column(GAP)) <= 1e-4, self.column(GAP)
        assert max(self.column("omni/logprob_gap")) <= 1e-4, self.column("omni/logprob_gap")
