"""The `doctor` command."""

import typer

from dali_pipes.cli.output import AsJson, print_json, print_table
from dali_pipes.tools.doctor.findings import findings
from dali_pipes.tools.doctor.machine import examined


def doctor(as_json: AsJson = False) -> None:
    """Check the driver, DALI, torch and the CUDA libraries, and say how to mend what is wrong."""
    found = list(findings(examined()))
    healthy = all(finding.status != "problem" for finding in found)
    if as_json:
        print_json({"ok": healthy, "checks": [finding._asdict() for finding in found]})
    else:
        rows: list[tuple[str, ...]] = []
        for name, status, detail, fix in found:
            rows.append((status, name, detail))
            if fix:
                rows.append(("", "", f"Fix: {fix}"))
        print_table(rows)
    raise typer.Exit(0 if healthy else 1)
