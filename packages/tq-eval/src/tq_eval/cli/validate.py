from dataclasses import asdict

import typer

from tq_eval.cli import options


def validate(json: options.Json = None) -> None:
    """Check the paper's claims: distortion, bias, ranking, needles and size."""
    from tq_eval.quality.validate import run_checks
    from tq_eval.results.export import write_json

    checks = run_checks()
    rows = [asdict(check) | {"passed": check.passed} for check in checks]
    write_json(json, "validate", {"checks": rows})
    if not all(check.passed for check in checks):
        raise typer.Exit(1)
