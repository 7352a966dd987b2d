"""Measures how far a cache moves the model's predictions."""

import torch


def divergences(reference: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each step's KL(reference || other) in nats, and whether their top tokens agree.

    Both arguments are logits or log-probabilities of shape `[steps, vocab_size]`.
    """
    log_p, log_q = reference.double().log_softmax(-1), other.double().log_softmax(-1)
    kl = torch.where(log_p.isfinite(), log_p.exp() * (log_p - log_q), 0).sum(-1)
    return kl, (log_p.argmax(-1) == log_q.argmax(-1)).double()
