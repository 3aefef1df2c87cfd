"""Draws the table of `gpuring run` in docs/figures.md as a chart.

python3 preload/measure/chart.py < docs/figures.md > docs/run.svg
"""

import html
import itertools
import sys
from collections.abc import Iterator

WAYS = [("plain", "#808a96"), ("gpuring run", "#1f883d"), ("the driver's blocking wait", "#d4730b")]
PANELS = [(310, "speed, against plain"), (620, "CPU cores")]
WIDTH, TOP, BAR, GAP, UNIT = 900, 62, 11, 12, 220  # pixels; UNIT is the length of 1.0
STYLE = "@media (prefers-color-scheme:dark){.page{fill:#0d1117;stroke:#30363d}text{fill:#e6edf3}}"


def table(page: str) -> list[list[str]]:
    _, found, rest = page.partition("| program | `gpuring run` | cores | blocking | cores | plain's cores |")
    if not found:
        sys.exit("standard input has no table of `gpuring run`: give docs/figures.md")
    lines = itertools.takewhile(lambda line: line.startswith("|"), rest.splitlines()[2:])
    return [[cell.strip(" †").replace("`", "") for cell in line.split("|")[1:]] for line in lines]


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{more}>{html.escape(words)}</text>'


def bar(x: int, y: int, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR - 1}" fill="{colour}"/>'


def shapes(rows: list[list[str]]) -> Iterator[str]:
    for i, (name, colour) in enumerate(WAYS):
        yield bar(310 + 110 * i, 14, BAR, colour) + text(326 + 110 * i, 23, name)
    for x, title in PANELS:
        yield text(x, TOP - 10, title, ' font-weight="bold"')
    for n, (program, speed, cores, flag_speed, flag_cores, plain_cores, *_) in enumerate(rows):
        top = TOP + n * (len(WAYS) * BAR + GAP)
        yield text(298, top + 2 * BAR - 2, program, ' text-anchor="end"')
        for (x, _), cells in zip(PANELS, [("1", speed, flag_speed), (plain_cores, cores, flag_cores)], strict=True):
            for i, cell in enumerate(cells):
                y, length = top + i * BAR, UNIT * float(cell.split()[0])
                yield bar(x, y, length, WAYS[i][1]) + text(x + length + 4, y + BAR - 2, cell, ' font-size="10"')


def main() -> None:
    rows = table(sys.stdin.buffer.read().decode())
    height = TOP + len(rows) * (len(WAYS) * BAR + GAP)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
        ' role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328">',
        f"<title>Speed and CPU of unchanged programs</title><style>{STYLE}</style>",
        f'<rect class="page" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" fill="#fff" stroke="#d8dee4"/>',
        *shapes(rows),
        "</svg>\n",
    ]
    sys.stdout.buffer.write("\n".join(lines).encode())


if __name__ == "__main__":
    main()
