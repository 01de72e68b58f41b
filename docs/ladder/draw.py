"""Writes the pictures in this folder: python docs/ladder/draw.py"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

INK, MUTED, TINT, MARKED = "#1F2328", "#59636E", "#F1F4F7", "#D55E00"
QUARTERS = ("#CDE7F7", "#C7EBDF", "#FBF5BD", "#F0D9E6")
BLUE = "#0072B2"


def box(x: float, y: float, width: float, height: float, fill: str, more: str = "") -> str:
    return f'<rect x="{x:g}" y="{y:.4g}" width="{width:g}" height="{height:.3g}" fill="{fill}"{more}/>'


def text(x: float, y: float, words: object, kind: str = "") -> str:
    """`kind` is h for a heading, n for a note, w for white on a colour, and empty for a centred label."""
    style = f' class="{kind}"' if kind else ""
    return f'<text x="{x:g}" y="{y:.4g}"{style}>{words}</text>'


def cell(x: int, y: int, width: int, height: int, fill: str, label: int) -> str:
    ink = "w" if fill == MARKED else ""
    return box(x, y, width - 1, height - 1, fill) + text(x + (width - 1) / 2, y + height / 2 + 3.5, label, ink)


def picture(width: int, height: int, parts: Iterable[str]) -> str:
    style = (
        f"text{{font:11px sans-serif;fill:{INK};text-anchor:middle}}.w{{fill:#fff;font-weight:bold}}"
        f".h{{font:bold 13px sans-serif;text-anchor:start}}.n{{font-size:12px;fill:{MUTED};text-anchor:start}}"
    )
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">'
    return "\n".join([opening, f"<style>{style}</style>", box(0, 0, width, height, "#fff"), *parts, "</svg>\n"])


def fragment() -> Iterator[str]:
    """Which lane holds each pair of elements of mma.sync's m16n8k16."""
    top, wide, high, marked = 66, 40, 18, 5
    for left, pairs, title in ((44, 8, "Left operand, 16 × 16"), (440, 4, "Accumulator, 16 × 8")):
        yield text(left, 24, title, "h")
        yield text(left, 42, "A cell is two columns, and names its lane.", "n")
        yield from (text(left + (pair + 0.5) * wide, top - 5, f"{2 * pair},{2 * pair + 1}") for pair in range(pairs))
        for row in range(16):
            yield text(left - 14, top + row * high + 12, row)
            for pair in range(pairs):
                lane, quarter = row % 8 * 4 + pair % 4, row // 8 + pair // 4 * 2
                fill = MARKED if lane == marked else QUARTERS[quarter]
                yield cell(left + pair * wide, top + row * high, wide, high, fill, lane)
    below = top + 16 * high + 22
    for left, names in ((44, ("a0", "a1", "a2", "a3")), (440, ("c0, c1", "c2, c3"))):
        for index, name in enumerate(names):
            yield box(left + 80 * index, below - 11, 14, 14, QUARTERS[index])
            yield text(left + 80 * index + 19, below, name, "n")
    yield text(44, below + 24, f"Colours are registers. Lane {marked} has the same places in both.", "n")


def swizzle() -> Iterator[str]:
    """Where the 16-byte chunks of eight 128-byte rows lie, and which of them one ldmatrix phase reads."""
    top, wide, high, wanted = 66, 34, 24, 2
    panels = (
        (60, "Row-major", False, "Eight rows on the same banks: eight passes."),
        (410, "Swizzled: chunk XOR row", True, "Eight rows on all the banks: one pass."),
    )
    for left, title, swizzled, outcome in panels:
        yield text(left, 24, title, "h")
        yield text(left, 42, "A column is four banks. A cell names its chunk.", "n")
        yield from (text(left + (place + 0.5) * wide, top - 5, 4 * place) for place in range(8))
        for row in range(8):
            yield text(left - 24, top + row * high + 15, f"row {row}")
            for chunk in range(8):
                place = chunk ^ row if swizzled else chunk
                yield cell(
                    left + place * wide, top + row * high, wide, high, MARKED if chunk == wanted else TINT, chunk
                )
        yield text(left, top + 8 * high + 20, outcome, "n")


def online_softmax() -> Iterator[str]:
    """One query's p after each of three tiles of four keys."""
    scores, size = (1.0, 2.0, 0.5, 1.5, 2.5, 1.0, 3.0, 2.0, 0.0, 2.5, 1.5, 2.0), 4
    left, wide, gap, tall, pitch = 100, 28, 12, 60, 92

    def x_of(key: int) -> int:
        return left + key * wide + key // size * gap

    yield text(16, 24, "One query's p = exp(score − row_max), as its keys arrive", "h")
    yield text(16, 52, "score", "n")
    yield from (text(x_of(key) + wide / 2 - 2, 52, f"{score:g}") for key, score in enumerate(scores))
    row_max, row_sum = -math.inf, 0.0
    for tile in range(len(scores) // size):
        first, end, floor = tile * size, (tile + 1) * size, 130 + tile * pitch
        before, row_max = row_max, max(scores[:end])
        correction = math.exp(before - row_max)
        added = sum(math.exp(score - row_max) for score in scores[first:end])
        yield text(16, floor - 24, f"after tile {tile + 1}", "n")
        yield box(left, floor, x_of(len(scores) - 1) + wide - 4 - left, 1, MUTED)
        for key, score in enumerate(scores[:end]):
            if key < first and correction < 1:
                was = tall * math.exp(score - before)
                yield box(x_of(key), floor - was, wide - 4, was, "none", f' stroke="{MUTED}" stroke-dasharray="3 2"')
            height = tall * math.exp(score - row_max)
            yield box(x_of(key), floor - height, wide - 4, height, BLUE if key < first else MARKED)
        change = "" if not tile else f", so correction = {correction:.2f}" if correction < 1 else ", as it was"
        carried = f"{row_sum:.2f} × {correction:.2f} + {added:.2f} = " if tile else ""
        row_sum = row_sum * correction + added
        yield text(480, floor - 34, f"row_max = {row_max:g}{change}", "n")
        yield text(480, floor - 14, f"row_sum = {carried}{row_sum:.2f}", "n")
    yield text(16, 344, f"Divided by {row_sum:.2f}, the last row is the softmax. Orange is the tile in hand.", "n")


if __name__ == "__main__":
    pictures = {
        "fragment": picture(720, 416, fragment()),
        "swizzle": picture(720, 296, swizzle()),
        "online-softmax": picture(740, 360, online_softmax()),
    }
    for name, svg in pictures.items():
        Path(__file__).with_name(f"{name}.svg").write_text(svg, encoding="utf-8")
