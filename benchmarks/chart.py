"""Draws docs/ratios.svg from the tables of docs/performance.md, so that each figure is written once."""

import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def ratios(page: str) -> Iterator[tuple[str, float]]:
    """Each named row of a table with a column "Ratio", but for those with no rival library as the peer."""
    for section in page.split("\n## ")[1:]:
        for table in re.findall(r"(?:^\|.*\n)+", section, re.M):
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
            for row in (dict(zip(header, cells, strict=True)) for cells in rows):
                if row.get("Ratio") and row["Work"] and not row.get("Peer", "").startswith(("ourselves", "`dpnp")):
                    yield f"{section.splitlines()[0]}: {row['Work'].replace('`', '')}", float(row["Ratio"])


if __name__ == "__main__":
    names, values = zip(*ratios((DOCS / "performance.md").read_text()), strict=True)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "dpprims", "font.size": 9}
    figure, axes = plt.subplots(figsize=(10, 0.2 * len(names) + 0.6), layout="constrained")
    colours = ["tab:blue" if value >= 1 else "tab:orange" for value in values]
    axes.bar_label(axes.barh(names, [v - 1 for v in values], left=1, color=colours), [f" {v:.2f} " for v in values])
    axes.set(xscale="log", xlim=(0.5, 8), ylim=(len(names), -1), xlabel="The peer's time over ours")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None, "Creator": None})
