"""Attention in plain PyTorch, for the tokens and masks that the kernels do not handle."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from tq_kernels import Scoring


def attend_exactly(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor,
    scoring: Scoring,
) -> torch.Tensor:
    """Takes `[batch, heads, tokens, dim]` tensors, and returns `[batch, tokens, heads, dim]`.

    The bool mask `visible` says which keys each query sees, in place of `scoring`'s window.
    """
    if scoring.soft_cap is None and scoring.sink_logits is None:
        output = scaled_dot_product_attention(
            query, key, value, visible, scale=scoring.scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous()
    groups = query.unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("bhgqd,bhtd->bhgqt", groups, key).flatten(1, 2).float() * scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if scoring.sink_logits is not None:
        lse = torch.logaddexp(lse, scoring.sink_logits.to(lse.device)[:, None, None])
    weights = (scores - lse).exp().to(value.dtype).unflatten(1, groups.shape[1:3])
    return torch.einsum("bhgqt,bhtd->bqhgd", weights, value).flatten(2, 3).contiguous()
