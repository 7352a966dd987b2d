"""Tells errors that the user can fix from bugs, and checks for optional dependencies.

The `tq` command prints a message for a user's error, and a traceback for anything else.
"""

import contextlib
import importlib.util
import os
import re
import traceback
from collections.abc import Iterator

_NO_MEMORY = "out of memory|can't allocate memory"
_PLUGIN_PACKAGES = ("tq_vllm", "tq_cache", "tq_kernels", "tq_core")


class UserError(ValueError):
    """An option or a file cannot be used. The message names the cause, and the remedy if any."""


def is_user_error(error: Exception) -> bool:
    """Returns whether the user can fix the error. A full disk or too little memory counts."""
    if isinstance(error, UserError | OSError | MemoryError):
        return True
    if isinstance(error, RuntimeError):
        # PyTorch's errors for a failed allocation have no common class.
        return bool(re.search(_NO_MEMORY, str(error)))
    from tq_cache import UsageError  # Imports PyTorch, which would slow every command's start.

    return isinstance(error, UsageError)


def error_message(error: Exception) -> str:
    """Returns the error's text. Python's own `MemoryError` has none."""
    return str(error) or "out of memory"


def _is_plugin_bug(error: BaseException) -> bool:
    """Returns whether the plugin, and not vLLM, raised something other than a `UsageError`."""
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
    """Turns vLLM's refusal of a setting into a `UserError`, and lets the plugin's bugs through.

    If the engine fails in a process of its own, vLLM has already logged the cause.
    """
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


def require(module: str, extra: str) -> None:
    """Raises `UserError`, naming the extra to install, if an optional module is missing."""
    if not importlib.util.find_spec(module):
        raise UserError(
            f"this needs {module}; from the repository, run: "
            f'uv pip install "packages/tq-eval[{extra}]"'
        )


def require_vllm() -> None:
    """Raises `UserError` unless vLLM and the plugin are installed and have a device to run on."""
    import torch

    for module in "vllm", "tq_vllm":
        require(module, "vllm")
    if not torch.cuda.device_count() and os.environ.get("TQ_VLLM_CPU") != "1":
        raise UserError("vLLM needs a GPU; set TQ_VLLM_CPU=1 to try it, slowly, on the CPU")
