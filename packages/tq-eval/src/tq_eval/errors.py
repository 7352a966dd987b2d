"""Which errors are the user's to mend. They get a message, and all others keep their traceback."""

import contextlib
import re
import traceback
from collections.abc import Iterator

_NO_MEMORY = "out of memory|can't allocate memory"
_PLUGIN_PACKAGES = ("tq_vllm", "tq_cache", "tq_kernels", "tq_core")


class UserError(ValueError):
    """An option or a file cannot be used. The message names the cause, and the remedy if any."""


def is_user_error(error: Exception) -> bool:
    """Errors of the machine, such as a full disk or too little memory, count too."""
    if isinstance(error, UserError | OSError | MemoryError):
        return True
    if isinstance(error, RuntimeError):
        # PyTorch's errors for a failed allocation have no common class.
        return bool(re.search(_NO_MEMORY, str(error)))
    from tq_cache import UsageError  # Imports PyTorch, which would slow every command's start.

    return isinstance(error, UsageError)


def message(error: Exception) -> str:
    return str(error) or "out of memory"


def _is_plugin_bug(error: BaseException) -> bool:
    """Whether our code raised it, rather than vLLM's, and not as a `UsageError`."""
    from pydantic import ValidationError

    from tq_cache import UsageError

    if isinstance(error, UsageError):
        return False
    if isinstance(error, ValidationError):
        # vLLM's configurations are pydantic classes, which wrap the errors of their validators.
        causes = (entry.get("ctx", {}).get("error") for entry in error.errors())
        return any(_is_plugin_bug(cause) for cause in causes if isinstance(cause, Exception))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "vllm" or package in _PLUGIN_PACKAGES:
            return package != "vllm"
    return False


@contextlib.contextmanager
def starting_vllm() -> Iterator[None]:
    """vLLM refuses settings with these errors, and logs the cause if its own process fails."""
    try:
        yield
    except (ValueError, TypeError, NotImplementedError) as error:
        if _is_plugin_bug(error):
            raise
        raise UserError(f"vLLM cannot start: {error}") from error
    except RuntimeError as error:
        if "Engine core initialization failed" not in str(error):
            raise
        raise UserError(f"vLLM cannot start: {error}") from error
