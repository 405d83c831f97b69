"""The `snapserve` command, and how its errors reach the user."""

import contextlib
import errno
import logging
import sys
from typing import Any

import click

from snapserve.cli import images, migrations, replicas, transfers
from snapserve.errors import SnapserveError

INTERRUPTED = 130
_MAKE_ROOM = "Make room with `snapserve rm` and `snapserve gc`, or set SNAPSERVE_HOME to a larger one."


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (SnapserveError, OSError) as error:
            text = str(error)
            if isinstance(error, OSError) and error.strerror:
                text = f"{error.filename or 'Reading or writing failed'}: {error.strerror}."
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    text = f"The disk is full{f' at {error.filename}' * bool(error.filename)}. {_MAKE_ROOM}"
            click.echo(f"Error: {text}", err=True)
            sys.exit(getattr(error, "exit_code", 1))
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):
                click.echo("Interrupted.", err=True)
            sys.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="snapserve")
def commands() -> None:
    """Snapshot a model once, and serve vLLM replicas from it.

    The store is in SNAPSERVE_HOME, by default ~/.local/share/snapserve.

    \b
    Exit codes: 0 done, 1 failed, 2 wrong usage, 3 input refused,
    4 not found, 5 damaged data, 130 interrupted.
    """
    logging.basicConfig(format="Warning: %(message)s")


for command in (*replicas.COMMANDS, *migrations.COMMANDS, *images.COMMANDS, *transfers.COMMANDS):
    commands.add_command(command)


def main() -> None:
    commands(prog_name="snapserve")
