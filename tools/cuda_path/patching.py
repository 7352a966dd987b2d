"""Replaces attributes of other projects' modules and classes."""

from typing import Any


def replace(owner: Any, **attributes: Any) -> None:
    """Set existing attributes. A name that a new release has dropped raises `AttributeError`."""
    for name, value in attributes.items():
        if not hasattr(owner, name):
            raise AttributeError(f"{owner!r} no longer has {name!r}; update the harness")
        setattr(owner, name, value)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
