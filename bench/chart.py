"""Draws docs/performance.svg from the frameworks table of docs/performance.md: `python -m bench.chart`."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| (\d+) \(\d+\) \| (\d+) \(\d+\) \| [\d.]+ \|", re.MULTILINE)
WIDTH, LEFT, LONGEST_BAR, TOP, ROW_HEIGHT = 760, 215, 380, 52, 52


def bar(y: int, name: str, microseconds: int, scale: float, colour: str) -> str:
    length = round(microseconds * scale)
    return (
        f'<rect x="{LEFT}" y="{y}" width="{length}" height="18" rx="2" fill="{colour}"/>'
        f'<text x="{LEFT + length + 6}" y="{y + 14}">{microseconds} µs, {name}</text>'
    )


def main() -> None:
    section = (DOCS / "performance.md").read_text().partition("## Inside a framework")[2]
    rows = [(label, peer, int(theirs), int(ours)) for label, peer, theirs, ours in ROW.findall(section)]
    scale = LONGEST_BAR / max(max(row[2:]) for row in rows)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{TOP + ROW_HEIGHT * len(rows)}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2933">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="16" y="28" font-size="16" font-weight="bold">Time added to a request (less is better)</text>',
    ]
    for index, (label, peer, theirs, ours) in enumerate(rows):
        y = TOP + index * ROW_HEIGHT
        lines.append(f'<text x="{LEFT - 10}" y="{y + 24}" text-anchor="end">{label}</text>')
        lines += [bar(y, "Caudal", ours, scale, "#0b6e99"), bar(y + 20, peer, theirs, scale, "#b8c2cc")]
    (DOCS / "performance.svg").write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
