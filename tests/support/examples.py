"""The example recipes, and what it takes to run one on a miniature."""

from swift_omni_grpo.server.from_recipe import DEVICES, TORCHRUN
from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import swift_command
from swift_omni_grpo.utils.recipe import Recipe
from tests.support import media
from tests.support.runs import PLUGIN, PROBES, ROOT, Trainer

FILES = sorted((ROOT / "examples").glob("*.yaml"))
_SPAN = {"solution": "0.5 to 2.0", "duration": 3.0, "problem_type": "temporal grounding"}
# For each `swift rlhf` recipe: the miniature's family, and a row like those that the recipe is meant for.
RUNS = {
    "train": ("qwen2_5_omni", "video", {}),
    "qwen2_5_omni_avqa": ("qwen2_5_omni", "image and audio", {"problem_type": "multiple choice"}),
    "qwen2_5_omni_grounding": ("qwen2_5_omni", "video", _SPAN),
    "qwen2_5_omni_speech": ("qwen2_5_omni", "audio", {"solution": "a bad cab"}),
    "qwen3_omni_video": ("qwen3_omni_moe", "video", {}),
    "qwen3_omni_video_nodes": ("qwen3_omni_moe", "video", {}),
    "qwen3_omni_audio": ("qwen3_omni_moe", "audio", {}),
    "qwen3_omni_gspo": ("qwen3_omni_moe", "audio", {}),
    "qwen3_omni_dapo": ("qwen3_omni_moe", "audio", {}),
    "qwen3_5": ("qwen3_5", "image", {}),
    "smolvlm": ("smolvlm", "image", {}),
}
_HARDWARE = (*TORCHRUN, DEVICES, "CUDA_VISIBLE_DEVICES")
# The shared servers and the miniatures have their own.
_MEDIA_SIZES = ("FPS_MAX_FRAMES", "VIDEO_MAX_TOKEN_NUM", "IMAGE_MAX_TOKEN_NUM", "IMAGE_LONGEST_EDGE")
_SWAPPED = ("model", "torch_dtype", "dataset", "output_dir", "vllm_server_host", "vllm_server_port")
_SMALL = {
    "num_generations": 4,
    "per_device_train_batch_size": 8,  # one group alone ties by chance, and then has no gradient
    "gradient_accumulation_steps": 1,
    "max_completion_length": 6,
    "max_steps": 1,
    "vllm_tensor_parallel_size": 1,
}


def load(name):
    return Recipe.load(ROOT / "examples" / f"{name}.yaml")


def rows_for(name, kinds, folder):
    _, kind, columns = RUNS[name]
    both = media.row("<image><audio>Which?", images=kinds["image"]["images"], audios=kinds["audio"]["audios"])
    return media.write_rows(folder / "rows.jsonl", [(kinds | {"image and audio": both})[kind] | columns] * 2)


def shrunk(name):
    """The recipe's variables and flags, less those that name a model, a place, a size or a device."""
    recipe = load(name)
    env = {key: value for key, value in recipe.env.items() if key not in (*_HARDWARE, *_MEDIA_SIZES)}
    flags = {key: value for key, value in recipe.values.items() if key not in _SWAPPED} | _SMALL
    flags["external_plugins"] = [str(ROOT / path) for path in flags["external_plugins"]]
    if "steps_per_generation" in flags:
        flags |= {"steps_per_generation": 2, "per_device_train_batch_size": 4}
    if "move_model_batches" in flags:
        flags["move_model_batches"] = 2  # the miniature's layers
    return env, flags


def released_smolvlm(folder, rows, env=None, **flags):
    """Starts examples/smolvlm.yaml on the released weights."""
    recipe, here = load("smolvlm"), recipes.on_this_cpu(free_port())
    flags = recipe.values | here | {"external_plugins": [PROBES, PLUGIN]} | flags
    flags = {key: value for key, value in flags.items() if key not in ("ENV", "dataset", "output_dir")}
    flags |= {"bf16": flags["torch_dtype"] == "bfloat16", "system": None, "log_rollout_offpolicy_metrics": None}
    env = recipe.env | {"HF_HUB_OFFLINE": None} | (env or {})
    return Trainer(folder, flags.pop("model"), None, rows, env=env, **{"command": swift_command("rlhf")} | flags)
