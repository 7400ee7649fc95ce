"""How every command ends when it cannot go on."""

import contextlib
import signal
from collections.abc import Iterator

import typer

from swift_omni_grpo.errors import OmniGRPOError, Preempted


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Our errors end in their message, and a signal unwinds like Ctrl-C, so that children are stopped."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except OmniGRPOError as error:
        typer.echo(f"omni-grpo: {error}", err=True)
        raise typer.Exit(143 if isinstance(error, Preempted) else 1) from None
    except KeyboardInterrupt:
        typer.echo("omni-grpo: interrupted; all its processes have been stopped.", err=True)
        raise typer.Exit(130) from None
