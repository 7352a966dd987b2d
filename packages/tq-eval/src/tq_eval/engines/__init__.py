"""The engines that `tq eval` can run a model on."""

from tq_eval.engines.base import Engine, Setup, Starter, starter

__all__ = ["Engine", "Setup", "Starter", "starter"]
