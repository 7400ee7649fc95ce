"""The faults that the patches fix are still in the installed vLLM. When one of these fails, its patch can go."""

from packaging.version import Version

from swift_omni_grpo.utils.versions import installed

OLD = Version(installed("vllm")) < Version("0.32")


def test_vllms_own_positions_differ(stock):
    qwen3, qwen2_5 = (stock[family]["positions"] for family in ("qwen3_omni_moe", "qwen2_5_omni"))
    assert qwen3["text"] == qwen2_5["text"] == qwen2_5["image"] == 0
    assert bool(qwen3["image"]) == OLD
    assert qwen3["video at an odd rate"] and qwen2_5["video"]


def test_vllms_guess_at_interleaving_fails(stock):
    assert stock["interleaving"] == {"VAVA": True, "VAVA..VAVA": not OLD, "AAVV": False}
