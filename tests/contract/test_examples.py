"""ms-swift's own parsers read every example recipe as it stands."""

import os
from unittest import mock

import pytest

from swift_omni_grpo import Settings, install
from swift_omni_grpo.server.from_recipe import DEVICES, local_server
from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.recipe import Recipe
from tests.support import examples
from tests.support.doctor import diagnose, write_recipe

each_file = pytest.mark.parametrize("path", examples.FILES, ids=lambda path: path.stem)


def parse(arguments, words):
    """Names, types and choices. What follows in ms-swift would download the model and wait for the server."""
    from swift.cli.main import parse_yaml_args
    from swift.utils import parse_args

    with mock.patch.dict(os.environ), mock.patch.object(arguments, "__post_init__"):
        parse_yaml_args(words)
        Settings.load()
        parsed, unknown = parse_args(arguments, words)
    assert not unknown
    return parsed


@each_file
def test_ms_swift_parses_it(path):
    from swift.arguments import RLHFArguments, RolloutArguments
    from swift.model import get_matched_model_meta

    from swift_omni_grpo.tools.doctor.megatron import megatron_arguments

    install()
    arguments = {"rollout": RolloutArguments, "qwen3_omni_audio_megatron": megatron_arguments()}.get(path.stem)
    assert (arguments is None) == (path.stem in examples.RUNS), "every `swift rlhf` recipe must also run a step"
    args = parse(arguments or RLHFArguments, [str(path)])
    assert get_matched_model_meta(args.model) and all((examples.ROOT / p).is_file() for p in args.external_plugins)

    recipe = Recipe.load(path, ["--vllm_server_host", "127.0.0.1"])
    if DEVICES in recipe.env:
        assert parse(RolloutArguments, local_server(recipe).flags).model == args.model
    ranks = int(recipe.env.get("NPROC_PER_NODE", 1)) * int(recipe.env.get("NNODES", 1))
    if arguments is megatron_arguments():
        batch, _ = args.resolve_generation_batch_size(None, None, args.global_batch_size, args.num_generations)
        copies = ranks // args.tensor_model_parallel_size
        args.validate_batch_dp_alignment(batch, args.num_generations, copies, args.micro_batch_size, ranks)
    elif arguments is None:
        assert ranks * args.per_device_train_batch_size * args.gradient_accumulation_steps % args.num_generations == 0


@each_file
def test_it_says_what_it_is_meant_for_and_what_it_has_run_on(path):
    assert "\n# Meant for: " in path.read_text() and "\n# Run on: " in path.read_text()


@pytest.mark.parametrize("name", [name for name, (family, *_) in examples.RUNS.items() if "omni" in family])
def test_with_a_miniature_the_doctor_finds_nothing(name, miniature, kinds, tmp_path):
    family, rows = examples.RUNS[name][0], examples.rows_for(name, kinds, tmp_path)
    env, flags = examples.shrunk(name)
    flags |= recipes.VLLM | {"use_cpu": True, "deepspeed": ..., "sleep_level": ...}
    if flags["vllm_mode"] == "server":
        flags |= recipes.attached(free_port(), free_port())
        env[DEVICES] = "cpu"
    assert diagnose(write_recipe(tmp_path, miniature(family), family, rows, env, **flags)).findings == []
