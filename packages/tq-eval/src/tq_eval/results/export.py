"""Defines the one format that every command's `--json` writes."""

import json
from pathlib import Path
from typing import Any

from tq_eval.files import write_utf8
from tq_eval.results.provenance import Provenance, current_provenance


def write_json(
    path: Path | None, kind: str, figures: dict[str, Any], engine: str | None = None
) -> None:
    """Writes a command's figures with this process's provenance, if a path was given."""
    if path:
        write_figures(path, kind, figures, current_provenance(engine))


def write_figures(path: Path, kind: str, figures: dict[str, Any], provenance: Provenance) -> None:
    """Writes one object: four keys that all commands share, and then the keys of `figures`.

    `kind` is the command's name, such as `"bench kernels"`.
    """
    document = {
        "format": "turboquant-figures",
        "version": 1,
        "kind": kind,
        "provenance": provenance.as_json(),
        **figures,
    }
    write_utf8(path, json.dumps(document, indent=1) + "\n")
