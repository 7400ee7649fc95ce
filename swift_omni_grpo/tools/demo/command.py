"""Defines the command lines of `omni-grpo demo`, `demo-speech`, `demo-vision` and `demo-tools`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from swift_omni_grpo.tools.data.command import Overwrite

Output = Annotated[Path, typer.Option(help="Folder for the model, its data, the recipes, the logs and the result.")]


class Family(str, Enum):
    qwen3_omni_moe = "qwen3_omni_moe"
    qwen2_5_omni = "qwen2_5_omni"


def demo(
    output: Output = Path("omni-grpo-demo"),
    family: Annotated[Family, typer.Option(help="Whose real classes the miniature has.")] = Family.qwen3_omni_moe,
    overwrite: Overwrite = False,
    async_generate: Annotated[bool, typer.Option("--async-generate", help="Sample each rollout a step early.")] = False,
) -> None:
    """Train a miniature with GRPO through real ms-swift and vLLM, and print held-out accuracy before and after."""
    from swift_omni_grpo.tools.demo.demos import run_demo

    run_demo(output.expanduser().resolve(), family.value, overwrite=overwrite, async_generate=async_generate)


def demo_speech(
    recordings: Annotated[
        Path | None, typer.Option(help="Has a folder of recordings for each label.", show_default="espeak-ng's digits")
    ] = None,
    encoder: Annotated[str, typer.Option(help="A Whisper model's Hugging Face id or folder.")] = "openai/whisper-tiny",
    output: Output = Path("omni-grpo-demo-speech"),
    overwrite: Overwrite = False,
) -> None:
    """Teach a small model with Whisper's encoder to label speech: a brief `swift sft`, then GRPO through vLLM."""
    from swift_omni_grpo.tools.demo.demos import run_speech_demo

    run_speech_demo(output.expanduser().resolve(), recordings and recordings.expanduser(), encoder, overwrite=overwrite)


def demo_vision(
    recipe: Annotated[Path, typer.Argument(help="A colocate recipe for images, such as examples/smolvlm.yaml.")],
    output: Output = Path("omni-grpo-demo-vision"),
    overwrite: Overwrite = False,
) -> None:
    """Teach a released model which way arrows point, on the CPU, and compare held-out scores before and after."""
    from swift_omni_grpo.tools.demo.demos import run_vision_demo

    run_vision_demo(output.expanduser().resolve(), recipe, overwrite=overwrite)


def demo_tools(output: Output = Path("omni-grpo-demo-tools"), overwrite: Overwrite = False) -> None:
    """Teach a miniature to watch the right second of a clip, and compare held-out accuracy with tools and without."""
    from swift_omni_grpo.tools.demo.demos import run_tools_demo

    run_tools_demo(output.expanduser().resolve(), overwrite=overwrite)
