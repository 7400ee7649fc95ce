"""ms-swift's own parsers read every example recipe as it stands."""

import importlib
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from swift_omni_grpo import Settings
from swift_omni_grpo.recipe import Recipe
from swift_omni_grpo.rollout.described import DEVICES, local_server
from tests.support import examples

each_file = pytest.mark.parametrize("path", examples.FILES, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def megatron_arguments():
    """ms-swift's class for `megatron rlhf`. Megatron needs a GPU to install, so its imports get blanks."""
    import swift

    package = types.ModuleType("swift.megatron")
    package.__path__ = [str(Path(swift.__file__).with_name("megatron"))]
    blank = mock.MagicMock()
    blank.core.__version__ = "0.16.0"
    absent = "megatron megatron.core megatron.core.transformer.enums mcore_bridge.model swift.megatron.utils"
    sys.modules.update(dict.fromkeys(absent.split(), blank) | {"swift.megatron": package})
    try:
        return importlib.import_module("swift.megatron.arguments").MegatronRLHFArguments
    finally:
        for name in [name for name in sys.modules if name.startswith(("megatron", "mcore_bridge", "swift.megatron"))]:
            del sys.modules[name]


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
def test_ms_swift_parses_it(path, megatron_arguments):
    from swift.arguments import RLHFArguments, RolloutArguments
    from swift.model import get_matched_model_meta

    arguments = {"rollout": RolloutArguments, "qwen3_omni_audio_megatron": megatron_arguments}.get(path.stem)
    assert (arguments is None) == (path.stem in examples.RUNS), "every `swift rlhf` recipe must also run a step"
    args = parse(arguments or RLHFArguments, [str(path)])
    assert get_matched_model_meta(args.model) and all((examples.ROOT / p).is_file() for p in args.external_plugins)

    recipe = Recipe.load(path, ["--vllm_server_host", "127.0.0.1"])
    if DEVICES in recipe.env:
        assert parse(RolloutArguments, local_server(recipe).flags).model == args.model
    ranks = int(recipe.env.get("NPROC_PER_NODE", 1)) * int(recipe.env.get("NNODES", 1))
    if arguments is megatron_arguments:
        batch, _ = args.resolve_generation_batch_size(None, None, args.global_batch_size, args.num_generations)
        copies = ranks // args.tensor_model_parallel_size
        args.validate_batch_dp_alignment(batch, args.num_generations, copies, args.micro_batch_size, ranks)
    elif arguments is None:
        assert ranks * args.per_device_train_batch_size * args.gradient_accumulation_steps % args.num_generations == 0


@each_file
def test_it_says_what_it_is_meant_for_and_what_it_has_run_on(path):
    assert "\n# Meant for: " in path.read_text() and "\n# Run on: " in path.read_text()
