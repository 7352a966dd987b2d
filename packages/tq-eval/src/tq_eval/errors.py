"""Which errors are the user's to mend. They get a message, and all others keep their traceback."""

import contextlib
import re
from collections.abc import Iterator

_NO_MEMORY = "out of memory|can't allocate memory"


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


@contextlib.contextmanager
def starting_vllm() -> Iterator[None]:
    """vLLM refuses settings with these errors, and logs the cause if its own process fails."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"vLLM cannot start: {error}") from error
    except RuntimeError as error:
        if "Engine core initialization failed" not in str(error):
            raise
        raise UserError(f"vLLM cannot start: {error}") from error
