"""A soak's memory and latency as a picture."""

from pathlib import Path

from harness.schema.soak import Soak


def draw(soak: Soak, path: Path) -> None:
    if not (curves := soak.curves()):
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 2.2 * len(curves)), layout="constrained")
    panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
    for panel, (title, lines) in zip(panels, curves.items(), strict=True):
        for name, points in lines.items():
            panel.plot([at / 60 for at, _ in points], [value for _, value in points], ".-", markersize=3, label=name)
        panel.set_ylabel(title)
        panel.set_ylim(0, panel.get_ylim()[1] * 1.1)
        panel.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    panels[-1].set_xlabel("minutes")
    figure.suptitle(f"A soak of {soak.requests:,} requests")
    figure.savefig(path, dpi=110)
