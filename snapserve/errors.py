"""The errors users see. Each message gives the thing, the cause and the next step."""

import errno

_MAKE_ROOM = "Make room with `snapserve rm` and `snapserve gc`, or set SNAPSERVE_HOME to a larger one."
_ADVICE = {
    errno.EMFILE: " Raise `ulimit -Hn`, or a service's LimitNOFILE.",
    errno.EROFS: " Use a folder that can be written; the store's is SNAPSERVE_HOME.",
    errno.ENOMEM: " Free some, or raise the container's memory limit or `ulimit -v`.",
}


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


def explained(error: Exception) -> str:
    """An error of the system, worded as ours are."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full{f' at {error.filename}' * bool(error.filename)}. {_MAKE_ROOM}"
    return f"{error.filename or 'Reading or writing failed'}: {error.strerror}.{_ADVICE.get(error.errno or 0, '')}"
