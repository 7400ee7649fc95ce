"""The `omni-grpo` command line. Heavy imports happen inside the commands, so that --help is quick."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

import typer

from swift_omni_grpo.errors import OmniGRPOError, Preempted
from swift_omni_grpo.tools.data.command import convert
from swift_omni_grpo.tools.demo.command import demo, demo_speech, demo_tools, demo_vision
from swift_omni_grpo.tools.doctor.command import doctor
from swift_omni_grpo.tools.evaluation.command import compare, evaluate, filter_rows
from swift_omni_grpo.tools.launcher.command import serve, train
from swift_omni_grpo.tools.report.command import report
from swift_omni_grpo.tools.selftest.command import selftest
from swift_omni_grpo.utils.secrets import redact
from swift_omni_grpo.utils.upstream import PLUGIN_PATH

_HELP = "GRPO on Qwen-Omni and other multimodal models in ms-swift."
_TAKES_SWIFT_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    """Exit with only the message of a plugin error, and treat SIGTERM like Ctrl-C, so that children are stopped."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except OmniGRPOError as error:
        typer.echo(redact(f"omni-grpo: {error}"), err=True)
        raise typer.Exit(143 if isinstance(error, Preempted) else 1) from None
    except KeyboardInterrupt:
        typer.echo("omni-grpo: interrupted; all its processes have been stopped.", err=True)
        raise typer.Exit(130) from None


def plugin_path() -> None:
    """Print the file to pass to --external_plugins."""
    typer.echo(PLUGIN_PATH)


def _add(command: Callable[..., None], **options: Any) -> None:
    app.command(**options)(_exit_on_error()(command))


app = typer.Typer(help=_HELP, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_add(convert)
_add(doctor, context_settings=_TAKES_SWIFT_FLAGS)
_add(train, context_settings=_TAKES_SWIFT_FLAGS)
_add(evaluate, name="eval", context_settings=_TAKES_SWIFT_FLAGS)
_add(compare)
_add(filter_rows, name="filter")
_add(report)
_add(selftest)
_add(demo)
_add(demo_speech)
_add(demo_vision)
_add(demo_tools)
_add(plugin_path)
_add(serve, context_settings=_TAKES_SWIFT_FLAGS)
