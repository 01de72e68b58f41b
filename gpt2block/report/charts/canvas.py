"""What the charts share: colours, type, and a titled figure that is laid out in inches."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator, Mapping

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, NullLocator

# Okabe and Ito's colours, which stay apart under the common colour-vision deficiencies.
STAGE_COLOURS = {"layernorm": "#F0E442", "qkv": "#56B4E9", "attention": "#D55E00", "proj": "#CC79A7", "mlp": "#0072B2"}
LINE_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#1F2328")
MARKERS = "osD^vPX*"  # one more than the colours, so that pairs do not repeat
INK, MUTED, FAINT, TINT, UNSTAGED = "#1F2328", "#59636E", "#E6EAEF", "#F1F4F7", "#AEB6BF"

WIDTH, MARGIN, HEADER = 10.0, 0.25, 0.85  # inches
TINY, SMALL, NORMAL, LARGE = 8.0, 8.5, 10.0, 13.0  # points
POINTS_PER_INCH = 72
TICK = "{x:,.10g}"  # plain digits, on a logarithmic axis too

SETTINGS = {
    "text.parse_math": False,  # a `$` in a name is text
    "svg.hashsalt": "gpt2block",  # the same ids in every rendering
    "savefig.dpi": 160,
    "font.size": NORMAL,
    "text.color": INK,
    "axes.edgecolor": UNSTAGED,
    "axes.labelcolor": MUTED,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": FAINT,
    "legend.frameon": False,
    "legend.fontsize": 9,
    **{f"{axis}tick.color": UNSTAGED for axis in "xy"},
    **{f"{axis}tick.labelcolor": MUTED for axis in "xy"},
    **{f"{axis}tick.labelsize": 9 for axis in "xy"},
}


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Sets the caller's matplotlib settings aside, and puts them back."""
    with matplotlib.style.context(SETTINGS, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still spell such a name
        yield


def titled(title: str, subtitle: str, height: float) -> Figure:
    figure = Figure(figsize=(WIDTH, height))
    room = WIDTH - 2 * MARGIN
    place = figure.dpi_scale_trans
    figure.text(MARGIN, height - 0.38, fitted(title, room, LARGE), size=LARGE, weight="bold", transform=place)
    figure.text(MARGIN, height - 0.62, fitted(subtitle, room, 9), size=9, color=MUTED, transform=place)
    return figure


def plot_area(figure: Figure, left: float, right: float, bottom: float, top: float = HEADER) -> Axes:
    """Axes at these distances from the figure's edges."""
    height = figure.get_figheight()
    return figure.add_axes((left / WIDTH, bottom / height, 1 - (left + right) / WIDTH, 1 - (top + bottom) / height))


def legend(figure: Figure, entries: Mapping[str, Artist], left: float, top: float, columns: int) -> None:
    """`top` is measured from the figure's lower edge."""
    figure.legend(
        list(entries.values()),
        list(entries),
        loc="upper left",
        bbox_to_anchor=(left, top),
        bbox_transform=figure.dpi_scale_trans,
        ncols=columns,
        borderpad=0,
        borderaxespad=0,
        handlelength=1.4,
        handletextpad=0.5,
        columnspacing=1.5,
    )


def log_ticks(axis: Axis, ratio: float) -> None:
    """At 1, 2 and 5 times each power of ten, or at the powers alone if the axis's values span a large `ratio`."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 1000 else (1,)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(TICK)


def inches(text: str, size: float) -> float:
    font = FontProperties(size=size)
    widths = (text_to_path.get_text_width_height_descent(line, font, False)[0] for line in text.splitlines())
    return max(widths, default=0) / POINTS_PER_INCH


def printable(text: str) -> str:
    """SVG cannot hold control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def fitted(text: str, room: float, size: float) -> str:
    text = printable(text)
    while len(text) > 1 and (width := inches(text, size)) > room:
        text = text[: max(int(len(text) * room / width) - 2, 0)] + "…"
    return text


def wrapped(text: str, columns: int, lines: int) -> str:
    return textwrap.fill(printable(text), columns, max_lines=lines, placeholder="…")
