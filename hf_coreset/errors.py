"""The package's public exception and warning."""

import warnings


class CoresetError(ValueError):
    """An error that the user can fix. The message says what was expected, what was found and what to do.

    Example:
        try:
            select("runs/cifar10", keep=0.5)
        except CoresetError as error:
            print(error)
    """


class CoresetWarning(UserWarning):
    """The command continues, but its result is less reliable or complete than the user may expect.

    Example:
        warnings.simplefilter("error", CoresetWarning)
    """


def warn(message: str) -> None:
    warnings.warn(message, CoresetWarning, stacklevel=3)


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's exception, to quote in a message."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
