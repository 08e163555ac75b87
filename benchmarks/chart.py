"""Draws the comparison in the output of `make bench` as SVG: standard input to standard output."""

import re
import sys
from html import escape

PEERS = {"nginx": "#8c959f", "Caddy": "#57606a", "mitmproxy": "#8c959f"}
OURS = "#0969da"
LEFT, CADDY_WIDTH, LONGEST, ROW = 110, 260, 1.8, 19


def panels(report: str) -> dict[str, dict[str, tuple[float, str]]]:
    found: dict[str, dict[str, tuple[float, str]]] = {}
    for work, peer, value, unit in re.findall(r"(?m)^  (.+?): (\S+) +([\d.]+) (\S+)$", report):
        found.setdefault(work, {})[peer] = float(value), unit
    return {work: bars for work, bars in found.items() if "Caddy" in bars}


def draw(report: str) -> str:
    shapes, y = ['<text x="10" y="22">Cost beside Caddy (dashed). Shorter is better.</text>'], 30
    for work, bars in panels(report).items():
        y += ROW + 8
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{escape(work)}</text>')
        top = y + 5
        for peer, (value, unit) in bars.items():
            y += ROW
            ratio = value / bars["Caddy"][0]
            width = min(ratio, LONGEST) * CADDY_WIDTH
            label = f"{value:g} {unit}{' (cut off)' if ratio > LONGEST else ''}"
            shapes += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(peer)}</text>',
                f'<rect x="{LEFT}" y="{y - 12}" width="{width:.0f}" height="15" '
                f'fill="{PEERS.get(peer, OURS)}"/>',
                f'<text x="{LEFT + width + 6:.0f}" y="{y}">{label}</text>',
            ]
        line = f"M{LEFT + CADDY_WIDTH} {top}V{y + 6}"
        shapes.append(f'<path d="{line}" stroke="#cf222e" stroke-dasharray="2 3" opacity=".6"/>')
    size = f'width="740" height="{y + 20}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    print(draw(sys.stdin.read()))
