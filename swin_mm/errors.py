"""Errors that the user, not the program, has to fix."""

from collections.abc import Sequence

_MOST_FAULTS_SHOWN = 20


class UserError(ValueError):
    """Bad input. The command line prints the message with no traceback."""


def refuse_if_any(faults: Sequence[str], source: object) -> None:
    """Report all the faults found in `source` in one error."""
    if not faults:
        return
    lines = list(faults[:_MOST_FAULTS_SHOWN])
    if len(faults) > len(lines):
        lines.append(f"... and {len(faults) - len(lines)} more")
    raise UserError("\n  ".join([f"{source} cannot be used:", *lines]))
