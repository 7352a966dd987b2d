"""The errors that a user can mend."""


class UsageError(ValueError):
    """An option, file or model cannot be used. The message is complete without a traceback."""
