"""The errors users see. Each message gives the thing, the cause and the next step."""


class SnapserveError(Exception):
    """Anything snapserve could not do."""

    exit_code = 1


class InputError(SnapserveError):
    """A checkpoint, module, name or setting that cannot be used as it is."""

    exit_code = 3


class NotFoundError(SnapserveError):
    """No such model, image, deployment or replica."""

    exit_code = 4


class DamagedError(SnapserveError):
    """Stored data is missing or does not match its hash."""

    exit_code = 5

    @property
    def cause(self) -> str:
        """The message without its advice, for when snapserve takes the next step itself."""
        return str(self).rpartition(". ")[0] + "."


def error_for(exit_code: int, message: str) -> SnapserveError:
    """Rebuild an error that crossed a socket."""
    kinds = {kind.exit_code: kind for kind in (InputError, NotFoundError, DamagedError)}
    return kinds.get(exit_code, SnapserveError)(message)
