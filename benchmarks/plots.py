"""Draws cumulative shares as SVG."""

import math
from html import escape

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 380, 70, 615, 20, 325
DECADES = 3
STYLES = (
    'stroke="#0b5cad" stroke-width="2.5"',
    'stroke="#b3541e" stroke-width="1.5" stroke-dasharray="6 3"',
    'stroke="#555" stroke-width="1.5" stroke-dasharray="2 2"',
)


def _x(share):
    return round(RIGHT + (RIGHT - LEFT) * max(math.log10(max(share, 1e-9)) / DECADES, -1), 1)


def _y(share):
    return round(BOTTOM - (BOTTOM - TOP) * share, 1)


def _text(x, y, words, anchor="middle", more=""):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{more}>{escape(words)}</text>'


def step_plot(curves, x_label, y_label):
    """Each curve is a list of shares, and rises by one step at each. The horizontal axis is logarithmic."""
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for share in (10**-power for power in range(DECADES + 1)):
        parts.append(f'<path d="M{_x(share)} {TOP}V{BOTTOM}" stroke="#ddd"/>')
        parts.append(_text(_x(share), BOTTOM + 18, f"{100 * share:g}%"))
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M{LEFT} {_y(share)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 8, _y(share) + 4, f"{share:.0%}", "end"))
    parts.append(_text((LEFT + RIGHT) / 2, HEIGHT - 12, x_label))
    parts.append(_text(-(TOP + BOTTOM) / 2, 18, y_label, more=' transform="rotate(-90)"'))
    for row, ((name, shares), style) in enumerate(zip(curves.items(), STYLES)):
        steps = {_x(share): _y(count / len(shares)) for count, share in enumerate(sorted(shares), 1) if share <= 1}
        path = "".join(f"H{x}V{y}" for x, y in steps.items())
        parts.append(f'<path d="M{LEFT} {BOTTOM}{path}H{RIGHT}" fill="none" {style}/>')
        parts.append(f'<path d="M310 {266 + 20 * row}h30" {style}/>')
        parts.append(_text(346, 270 + 20 * row, name, "start"))
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
