"""Measure TurboQuant on your own model. The interface is the `tq` command."""
