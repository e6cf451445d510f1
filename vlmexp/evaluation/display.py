"""A run's scores as text for the terminal."""

from collections.abc import Mapping
from typing import Any

from vlmexp.console import counted, printable, table

GROUPS_SHOWN = 20
LONGEST_LABEL = 64


def format_result(result: Mapping[str, Any]) -> str:
    blocks = []
    after, before = result["metrics"], result.get("metrics_before")
    if after and before:
        rows = [[name, _number(before.get(name)), _number(value)] for name, value in after.items()]
        blocks.append(table([["", "before", "after"], *rows]))
    elif after:
        blocks.append(table([[name, _number(value)] for name, value in after.items()]))
    for split, groups in result["groups"].items():
        rows = [[printable(value[:LONGEST_LABEL]), *map(_number, scores.values())] for value, scores in groups.items()]
        more = f"\n... and {len(rows) - GROUPS_SHOWN} more in result.json" if len(rows) > GROUPS_SHOWN else ""
        blocks.append(table([[split, *next(iter(groups.values()))], *rows[:GROUPS_SHOWN]]) + more)
    if truncated := sum(value for name, value in after.items() if name.endswith("/truncated")):
        blocks.append(f"{counted(truncated, 'answer')} reached the length limit (eval.max_new_tokens).")
    if result.get("stopped_early"):
        blocks.append(f"Training stopped early, after step {result['steps']} (eval.patience).")
    if result.get("selected_step") != result.get("steps") and "selected_step" in result:
        blocks.append(f"These are the weights of step {result['selected_step']}, the best in validation.")
    if "output_dir" in result:
        blocks.append(f"Results are in {result['output_dir']}")
    return "\n\n".join(blocks)


def _number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"
