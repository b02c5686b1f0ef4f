"""Draws `images/speed.svg` from the Ratio columns of `performance.md`."""

import math
from html import escape
from pathlib import Path

SOURCE, TARGET = Path(__file__).parent / "performance.md", Path(__file__).parent / "images/speed.svg"
LEFT, DECADE, ROW, TOP = 230, 210, 21, 44


def ratios():
    column = None
    for line in SOURCE.read_text().splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if not line.startswith("|"):
            column = None
        elif "Ratio" in cells:
            column = cells.index("Ratio")
        elif column is not None and cells[column].endswith("x") and not cells[0].startswith("Idle"):
            yield cells[0].replace("`", "").removesuffix(", s").removesuffix(", ms"), cells[column]


def render():
    rows = list(ratios())
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 26}" font-family="sans-serif" '
        'font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="24" font-size="14" font-weight="bold">'
        "Times as fast as Ray on two cores, with every event recorded (logarithmic)</text>",
    ]
    for power, label in enumerate(("Ray", "10x", "100x")):
        x = LEFT + DECADE * power
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{label}</text>')
    for index, (name, ratio) in enumerate(rows):
        y, length = TOP + ROW * index, round(DECADE * math.log10(float(ratio[:-1])))
        parts += [
            f'<text x="{LEFT + min(length, 0) - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<path d="M{LEFT} {y + 8}h{length}" stroke="#2f6fb5" stroke-width="14"/>',
            f'<text x="{LEFT + max(length, 0) + 6}" y="{y + 12}">{ratio}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    TARGET.write_text(render())
