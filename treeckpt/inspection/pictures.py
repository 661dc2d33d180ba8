"""Small SVG pictures of arrays: their boxes, their histograms and their heat maps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from treeckpt.inspection.placement import RankedBoxes
from treeckpt.layout.box import Box, Shape
from treeckpt.tree.stats import Numbers

ACCENT, ALARM = "#4d8fe0", "#e5484d"
# Light enough for dark labels, and dark enough to stand out from a white page.
_RANK_COLOURS = ("#6ea8f0", "#f2a65a", "#6cc795", "#e58fb8", "#b39df0", "#d9c65a", "#62c7d6", "#ee8877")
_WIDTH, _HEIGHT, _PIXEL = 156, 84, 3
_SHADES = 16


def rank_colour(rank: int) -> str:
    return _RANK_COLOURS[rank % len(_RANK_COLOURS)]


def box_map(label: str, shape: Shape, boxes: RankedBoxes) -> str:
    """The plane of the two dimensions that are cut most, at index 0 of the others."""
    cuts = [len({box.start[dim] for box, _ in boxes}) for dim in range(len(shape))]
    plane = sorted(sorted(range(len(shape)), key=lambda dim: (-cuts[dim], shape[dim] == 1))[:2])

    def extent(box: Box, dim: int | None, length: int) -> tuple[int, int]:
        if dim is None:
            return 0, length
        start, stop = (edge[dim] * (length // _PIXEL) // shape[dim] * _PIXEL for edge in box)
        return start, max(stop - start, _PIXEL)

    down, across = [None, None, *plane][-2:]
    drawn: dict[tuple[int, int], str] = {}  # Boxes that round to one corner are drawn once.
    for box, rank in boxes:
        if not any(start for dim, start in enumerate(box.start) if dim not in plane):
            (x, width), (y, height) = extent(box, across, _WIDTH), extent(box, down, _HEIGHT)
            rect = f'<rect x="{x}" y="{y}" width="{width - 0.5}" height="{height - 0.5}" fill="{rank_colour(rank)}">'
            number = f'<text x="{x + width / 2}" y="{y + height / 2}">{rank}</text>'
            fits = height >= 9 and width >= 7 * len(str(rank))
            drawn[x, y] = f"{rect}<title>rank {rank}: {box}</title></rect>{number if fits else ''}"
    return svg(label, _WIDTH, _HEIGHT, drawn.values())


def bar_chart(label: str, items: Sequence[tuple[int, str, str | None]], width: int, height: int) -> str:
    """A bar for each amount, with its title and colour. Only an amount of zero has no height."""
    tallest, step = max(amount for amount, _, _ in items) or 1, width / len(items)
    shapes = []
    for at, (amount, title, colour) in enumerate(items):
        tall = math.ceil(height * amount / tallest)
        place = f'x="{at * step:.1f}" y="{height - tall}" width="{step * 0.88:.1f}" height="{tall}"'
        shapes.append(f'<rect {place} fill="{colour or ACCENT}"><title>{title}</title></rect>')
    return svg(label, width, height, shapes)


def heat_map(heat: Numbers, width: int, height: int) -> str:
    """Larger magnitudes are more opaque, and a cell with NaN or Inf is red."""
    finite = np.isfinite(heat)
    known = np.where(finite, heat, 0)
    shades = np.where(finite, np.ceil(known / (known.max() or 1) * _SHADES), -1).astype(int)
    paths = []
    for shade in np.unique(shades).tolist():
        cells = "".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(shades == shade).tolist())
        paint = f'fill="{ALARM}"' if shade < 0 else f'fill="{ACCENT}" opacity="{max(shade / _SHADES, 0.03):.2f}"'
        paths.append(f'<path d="{cells}" {paint}/>')
    scale = f"scale({width / heat.shape[1]:.4f} {height / heat.shape[0]:.4f})"
    return svg("heat map", width, height, [f'<g transform="{scale}" shape-rendering="crispEdges">', *paths, "</g>"])


def svg(label: str, width: int, height: int, shapes: Iterable[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg role="img" aria-label="{label}" {size}>{"".join(shapes)}</svg>'
