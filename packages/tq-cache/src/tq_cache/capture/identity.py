"""Identifies a model by its weights and configuration, so that a profile can be tied to it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_SAMPLED_BYTES = 4096
_IRRELEVANT = {
    "architectures",
    "dtype",
    "id2label",
    "label2id",
    "transformers_version",
    "use_cache",
}
_DIGESTS = {"adapters": "other active adapters", "other_weights": "other weights"}
"""These settings' values are digests, which would mean nothing in a message."""


@dataclass(frozen=True)
class Identity:
    weights: str
    config: dict[str, Any]

    @classmethod
    def of(cls, weights: Iterable[torch.Tensor], config: Mapping[str, Any]) -> "Identity":
        return cls(digest_tensors(weights), relevant_settings(config))

    def difference(self, model: "Identity") -> str | None:
        """Returns why a profile with this identity does not fit `model`, or None if it does.

        A setting that only one side has is ignored: those come and go with library versions.
        """
        for name in sorted(self.config.keys() & model.config.keys()):
            if self.config[name] == model.config[name]:
                continue
            if name in _DIGESTS:
                return f"it was made with {_DIGESTS[name]}"
            return f"it has {name}={self.config[name]!r}, the model {model.config[name]!r}"
        if self.weights != model.weights:
            return "it was made from other weights, or from these in another dtype"
        return None


def relevant_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that may affect keys and values, as they read back from JSON."""
    kept = {
        name: value
        for name, value in config.items()
        if name not in _IRRELEVANT
        and not name.startswith(("_", "output_", "return_"))
        and not name.endswith("_token_id")
    }
    return json.loads(json.dumps(kept, default=str))


def digest_tensors(weights: Iterable[torch.Tensor]) -> str:
    """Hashes each tensor's checksum and a sample of it: one pass on its own device."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(f"{tuple(weight.shape)} {weight.dtype}".encode())
        if weight.is_meta or not weight.numel():
            continue
        raw = weight.detach().reshape(-1).view(torch.uint8)
        digest.update(raw[:: len(raw) // _SAMPLED_BYTES | 1].cpu().numpy().tobytes())
        aligned = raw[-raw.storage_offset() % 4 :]
        if words := len(aligned) // 4:
            checksum = aligned[: 4 * words].view(torch.int32).sum(dtype=torch.int32)
            digest.update(str(checksum.item()).encode())
    return digest.hexdigest()
