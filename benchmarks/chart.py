"""Draws the README's chart from the engine's figures."""

from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.contenders import DCP
from benchmarks.engine import COLUMNS, RANK0, SAVE, WARM
from benchmarks.stall import META
from benchmarks.tables import best_of_torch
from benchmarks.timing import OURS, SNAPSHOT

_STALL = "stall"
_ROWS = {
    SAVE: "Durable save",
    _STALL: "Stall of a background save",
    WARM: "Load",
    COLUMNS: "Load, resharded",
    RANK0: "torch.save file via rank 0",
}
_COLOURS = {
    "sharded-ckpt": "#1f8fe5",
    "torch.distributed.checkpoint": "#d9822b",
    "torchsnapshot": "#949aa3",
    "torch_checkpointing": "#7b61c9",
}
_INK = "#777e87"  # about 4 to 1 in contrast with both white and near black
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "speed",  # the same figures give the same file
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": _INK,
    "ytick.color": _INK,
}


@matplotlib.rc_context(_STYLE)
def draw(results: dict[str, Any], stalls: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (case, result) in zip(panels, sorted(results.items()), strict=True):
        for line, name in enumerate(_ROWS):
            row = stalls.get(case, {}).get("row", {}) if name == _STALL else result["rows"][name]
            times = [row.get(each, {}).get("seconds", []) for each in (OURS, DCP, SNAPSHOT, META)]
            times[1] = times[1] if name == _STALL else best_of_torch(row)
            for slot, ((label, colour), seconds) in enumerate(zip(_COLOURS.items(), times, strict=True)):
                if seconds:
                    bar = panel.barh(line + (min(slot, 2) - 1) * 0.28, median(seconds), 0.24, color=colour, label=label)
                    text = "%.3f s" if median(seconds) < 0.1 else "%.2f s"
                    # It takes torchsnapshot's place, and its bar is too short to show a colour.
                    panel.bar_label(bar, fmt=f"{text}, {label}" if slot == 3 else text, padding=3, fontsize=8.5)
        size = sum(result["needed_bytes"][WARM]) / 1e6
        panel.set_title(f"{result['tensors']:,} tensors, {size:,.0f} MB", loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], yticks=range(len(_ROWS)), yticklabels=_ROWS.values(), xmargin=0.17, frame_on=False)
        panel.tick_params(length=0)
    panels[0].set_ylim(len(_ROWS) - 0.5, -0.5)
    handles = {label: handle for handle, label in zip(*panels[0].get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
