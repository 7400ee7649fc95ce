"""`omni-grpo`. Heavy imports wait inside the commands, so that --help is quick."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from swift_omni_grpo.tools.data.command import convert
from swift_omni_grpo.tools.doctor.command import doctor
from swift_omni_grpo.tools.evaluation.command import evaluate
from swift_omni_grpo.tools.exit_codes import exit_on_error
from swift_omni_grpo.tools.launcher.command import train
from swift_omni_grpo.tools.report.command import report
from swift_omni_grpo.utils.host import PLUGIN_PATH

app = typer.Typer(
    help="GRPO on Qwen-Omni models in ms-swift.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_TAKES_SWIFT_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}

app.command()(convert)
app.command(context_settings=_TAKES_SWIFT_FLAGS)(doctor)
app.command(context_settings=_TAKES_SWIFT_FLAGS)(train)
app.command("eval", context_settings=_TAKES_SWIFT_FLAGS)(evaluate)
app.command()(report)


class Family(str, Enum):
    qwen3_omni_moe = "qwen3_omni_moe"
    qwen2_5_omni = "qwen2_5_omni"


@app.command()
def demo(
    output: Annotated[Path, typer.Option(help="Folder for the model, clips, recipes, logs and result.")] = Path(
        "omni-grpo-demo"
    ),
    family: Annotated[
        Family, typer.Option(help="Which real classes the miniature is built from.")
    ] = Family.qwen3_omni_moe,
) -> None:
    """Train a miniature with GRPO through real ms-swift and vLLM, and print held-out accuracy before and after."""
    from swift_omni_grpo.tools.demo.stages import run_demo

    with exit_on_error():
        run_demo(output.expanduser().resolve(), family.value)


@app.command()
def demo_speech(
    recordings: Annotated[
        Path | None,
        typer.Option(help="A folder with a folder of recordings for each label. Default: espeak-ng's digits."),
    ] = None,
    encoder: Annotated[
        str, typer.Option(help="A Whisper model: a Hugging Face id, or a folder.")
    ] = "openai/whisper-tiny",
    output: Annotated[Path, typer.Option(help="Folder for the model, recipes, logs and result.")] = Path(
        "omni-grpo-demo-speech"
    ),
) -> None:
    """Teach a small model with Whisper's encoder to label speech: a brief `swift sft`, then GRPO through vLLM."""
    from swift_omni_grpo.tools.demo.speech import run_speech_demo

    with exit_on_error():
        run_speech_demo(output.expanduser().resolve(), recordings and recordings.expanduser(), encoder)


@app.command()
def plugin_path() -> None:
    """Print the file to pass to --external_plugins."""
    typer.echo(PLUGIN_PATH)


@app.command(context_settings=_TAKES_SWIFT_FLAGS)
def serve(context: typer.Context) -> None:
    """Run `swift rollout` with the plugin, and restart it on failure. Takes a recipe, a trainer's too, and flags."""
    from swift_omni_grpo.server.command_line import server_command
    from swift_omni_grpo.server.supervisor import supervise
    from swift_omni_grpo.settings import Settings

    with exit_on_error():
        command, url = server_command(context.args)
        supervise(command, url, Settings.load(), lambda line: typer.echo(f"omni-grpo: {line}", err=True))
