"""Line charts as inline SVG."""

import math
from html import escape

Series = list[tuple[float, float]]
COLOURS = {"train": "#2a78d6", "valid": "#d9541e"}
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 180, 50, 18, 8, 20
MAX_POINTS = 500


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 4
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def chart(title: str, lines: dict[str, Series], log: bool = False) -> str:
    lines = {
        name: [(step, math.log10(value) if log else value) for step, value in points]
        for name, points in lines.items()
        if points
    }
    if not lines:
        return ""
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    margin = (max(values) - min(values)) * 0.05 or abs(values[0]) * 0.1 or 1
    low, high = min(values) - margin, max(values) + margin

    def x(step: float) -> str:
        return f"{LEFT + step / max(steps) * (WIDTH - LEFT - RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{TOP + (high - value) / (high - low) * (HEIGHT - TOP - BOTTOM):.1f}"

    shapes = []
    for tick in _ticks(low, high):
        label = _label(10 ** min(tick, 300) if log else tick)
        shapes.append(f'<path d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}" stroke="#e2e6ea"/>')
        shapes.append(f'<text x="{LEFT - 5}" y="{y(tick)}" dy="4" text-anchor="end">{label}</text>')
    for tick in _ticks(0, max(steps)):
        shapes.append(
            f'<text x="{x(tick)}" y="{HEIGHT - 4}" text-anchor="middle">{_label(tick)}</text>'
        )
    for name, points in lines.items():
        shown = points[:: -(len(points) // MAX_POINTS + 1)]
        path = " ".join(f"{x(step)},{y(value)}" for step, value in shown)
        shapes.append(
            f'<polyline points="{path}" fill="none" stroke="{COLOURS[name]}" stroke-width="2"/>'
        )
        shapes.append(
            f'<circle cx="{x(shown[0][0])}" cy="{y(shown[0][1])}" r="3" fill="{COLOURS[name]}"/>'
        )
    legend = "".join(
        f' <span style="color: {COLOURS[name]}">{name}</span>' for name in lines if len(lines) > 1
    )
    return (
        f"<figure><figcaption>{escape(title)}{legend}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(shapes)}</svg></figure>"
    )
