"""Start-up: what gets registered, and what stops a run before its weights load."""

import ast
import inspect
import os
import re
import socket
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from scripts.patch_table import table
from swift_omni_grpo import install, reward
from swift_omni_grpo.errors import ConfigError, UpstreamError
from swift_omni_grpo.media import settings as stored
from swift_omni_grpo.models import SPECS
from swift_omni_grpo.patches import applied, cpu, every_patch
from swift_omni_grpo.utils.upstream import resolve, wrap
from tests.support.runs import PLUGIN, ROOT

QWEN3 = "qwen3_omni_moe"


def test_install_registers_the_trainer_and_every_reward_once(configured):
    from swift.rewards import orms
    from swift.rlhf_trainers import GRPOTrainer
    from swift.trainers import TrainerFactory

    from swift_omni_grpo import OmniGRPOTrainer

    configured(QWEN3)
    patches = applied()
    install()
    assert applied() == patches
    assert TrainerFactory.get_trainer_cls(mock.Mock(rlhf_type="grpo")) is OmniGRPOTrainer
    assert issubclass(OmniGRPOTrainer, GRPOTrainer)

    @reward
    def brevity(completion):
        return -len(completion)

    assert orms["brevity"](args=None)(["a", "abc"], solution=[1, 2]) == [-1, -3]
    assert orms["omni_choice"](args=None)(["A", "B"], solution=["A", "A"]) == [1, 0]


def test_every_private_method_of_the_trainer_that_calls_super_has_one_to_call():
    from swift.rlhf_trainers import GRPOTrainer

    folder = ROOT / "swift_omni_grpo/backends/transformers"
    nodes = [node for name in ("step.py", "trainer.py") for node in ast.walk(ast.parse((folder / name).read_text()))]
    called = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "super()"}
    assert len(called) > 10 and not [name for name in called if not hasattr(GRPOTrainer, name)]


def test_a_rollout_has_the_stages_of_ms_swifts_own_in_their_order():
    """step.py and overlap/ spell them out, so a stage that ms-swift adds would otherwise be skipped in silence."""
    from swift.rlhf_trainers import GRPOTrainer

    from swift_omni_grpo import OmniGRPOTrainer

    def stages(method):
        return re.findall(r"self\.(\w+)\(", inspect.getsource(method))

    assert stages(GRPOTrainer._generate_and_score_completions) == [
        "_rollout_samples", "_score_completions", "_prepare_batch_inputs", "_postprocess_batch", "_log_rollout",
    ]  # fmt: skip
    assert stages(GRPOTrainer._rollout_samples) == [
        "resample_encode_failed_inputs",
        "to_samples",
        "_generate_completions",
    ]
    assert stages(GRPOTrainer._score_completions) == ["_compute_rewards_per_func", "_dynamic_sampling"]
    ours = OmniGRPOTrainer
    assert stages(ours._generate_and_score_completions)[2:] == [
        "_score_completions", "_rollout_samples", "_collate_and_score", "_check_and_report",
    ]  # fmt: skip
    assert stages(ours._collate_and_score) + stages(ours._check_and_report) == [
        "_prepare_batch_inputs", "_passes_before_training", "_check_sampler", "_postprocess_batch", "_log_rollout",
        "_report_on",
    ]  # fmt: skip


def test_every_patch_finds_its_target_or_is_for_another_version():
    for patch in every_patch():
        megatrons = patch.target.startswith(("megatron", "mcore_bridge", "swift.megatron"))  # Megatron's runs do
        if not megatrons and not re.fullmatch("cpu-.*-experts", patch.name):  # which look first
            assert all(map(resolve, patch.targets)), patch.name


def test_the_table_of_patches_in_the_docs_is_the_registrys():
    assert table() in (ROOT / "docs/upstream.md").read_text(), "run: python -m scripts.patch_table"
    names = {patch.name for patch in every_patch()}
    assert len(names) == len(every_patch()) and all(spec.patches <= names for spec in SPECS)


def test_an_ms_swift_that_lacks_an_import_says_what_to_install(monkeypatch):
    install()
    monkeypatch.delitem(sys.modules, "swift_omni_grpo.startup")
    monkeypatch.setitem(sys.modules, "swift.rewards", None)
    with pytest.raises(UpstreamError, match=r"swift\.rewards.*pip install 'ms-swift==4\.6"):
        install.__wrapped__()


def test_a_missing_host_name_says_what_to_install():
    with pytest.raises(UpstreamError, match=r"swift\.rewards:gone.*pip install 'ms-swift==4\.6"):
        wrap("swift.rewards:gone")(print)


@pytest.fixture
def vllm_without_qwen3_omni():
    """As vLLM 0.11.0 was."""
    from vllm import ModelRegistry

    older = {name: model for name, model in ModelRegistry.models.items() if "Qwen3Omni" not in name}
    with mock.patch.dict(ModelRegistry.models, older, clear=True):
        yield


def megatron_style_arguments(**values):
    """`megatron rlhf`'s arguments take this road. Importing Megatron on a CPU would alter this process's torch."""
    from swift.arguments import BaseArguments

    @dataclass
    class Arguments(BaseArguments):
        use_vllm: bool = True
        vllm_mode: str = "colocate"
        vllm_engine_kwargs: str | None = None

    return Arguments(**values)


def test_a_vllm_without_the_native_class_stops_every_command_that_would_build_an_engine(
    miniature, vllm_without_qwen3_omni
):
    from swift.arguments import RolloutArguments

    values = {"model": str(miniature(QWEN3)), "model_type": QWEN3, "external_plugins": [PLUGIN]}
    for parse in (RolloutArguments, megatron_style_arguments):
        with pytest.raises(UpstreamError, match=r"image-only.*Qwen3-Omni needs vLLM 0\.11\.1"):
            parse(**values)
    assert megatron_style_arguments(**values, vllm_mode="server").model_type == QWEN3


def test_asking_for_the_image_only_backend_is_refused(miniature):
    with pytest.raises(UpstreamError, match="Remove model_impl"):
        megatron_style_arguments(
            model=str(miniature(QWEN3)), external_plugins=[PLUGIN], vllm_engine_kwargs='{"model_impl": "transformers"}'
        )


def test_a_taken_port_is_an_error_before_any_engine_starts(miniature):
    from swift.pipelines.infer.rollout import SwiftRolloutDeploy

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = [
            "--model",
            str(miniature(QWEN3)),
            "--external_plugins",
            PLUGIN,
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        with pytest.raises(ConfigError, match=f"cannot listen on 127.0.0.1:{port}"):
            SwiftRolloutDeploy(flags)


def test_a_checkpoints_media_settings_yield_to_the_users_and_set_nothing_else(tmp_path):
    from swift_omni_grpo.media.active_settings import restore

    stored.save(
        {"FPS": 4.0, "SAMPLING_RATE": 8000, "IMAGE_MAX_TOKEN_NUM": 9, "LD_PRELOAD": "x", "--max_pixels": 7}, tmp_path
    )
    args = mock.Mock(resume_from_checkpoint=None, adapters=[], model_dir=tmp_path, max_pixels=None)
    with mock.patch.dict(os.environ, {"FPS": "1", "MAX_PIXELS": "5000"}, clear=True):
        notes = restore(args)
        assert dict(os.environ) == {"FPS": "1", "MAX_PIXELS": "5000", "SAMPLING_RATE": "8000"}
    assert args.max_pixels == 7 and "FPS=1 is kept; the checkpoint was trained with FPS=4.0" in notes


def test_cpu_adaptations_are_inactive_on_a_gpu():
    args = mock.Mock(sleep_level=1, deepspeed="zero3")
    with mock.patch("swift.utils.get_device_count", return_value=8), mock.patch.object(cpu, "cpu_deepspeed") as patch:
        cpu.adapt_arguments_to_cpu(args)
    assert args.sleep_level == 1 and not patch.called
