"""Draws the charts that the results have data for, and writes them, the CSV files and the page."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from gpt2block.report import compare, format, series, tables
from gpt2block.report.charts import ablation, attempts, canvas, roofline, scaling, tiles, timeline
from gpt2block.report.load import LabelledResult

PAGE = "report.html"
FEW = 4  # beyond this many results, sections start folded and lose the charts that only repeat their tables
SLUG_LENGTH = 60


def write(results: Sequence[LabelledResult], out: Path) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    tables.write_csv(results, out)
    few = len(results) <= FEW
    drawers = {"timeline": timeline.draw_timeline, "tiles": tiles.draw, "ablation": ablation.draw}
    if few:
        drawers |= {"stages": timeline.draw_stages, "roofline": roofline.draw}
    sections, curves, histories = [], [], []
    compared = series.to_compare(results)
    with canvas.style():
        for result, anchor, varied in zip(results, anchors(results), compare.varying(results), strict=True):
            prefix = f"{anchor}-" if len(results) > 1 else ""
            figures = {name: figure for name, draw in drawers.items() if (figure := draw(result))}
            charts = {name: saved(figure, out, prefix + name) for name, figure in figures.items()}
            rows = {name: list(table(result)) for name, table in tables.TABLES.items()}
            sections.append({"result": result, "anchor": anchor, "varied": varied, "charts": charts, "tables": rows})
        for number, found in enumerate(compare.scalings(compared), 1):
            name = "scaling" if number == 1 else f"scaling-{number}"
            curves.append((found.key, saved(scaling.draw(found), out, name)))
        for number, one in enumerate(series.series_in(results), 1):
            if figure := attempts.draw(one):
                histories.append((one, saved(figure, out, "attempts" if number == 1 else f"attempts-{number}")))
    comparisons = compare.comparisons(compared)
    html = template().render(sections=sections, curves=curves, histories=histories, comparisons=comparisons, few=few)
    (out / PAGE).write_text(html, encoding="utf-8", errors="replace")
    return out / PAGE


def anchors(results: Sequence[LabelledResult]) -> list[str]:
    """Labels as they can stand in a file's name, numbered if that makes two alike."""
    slugs = [re.sub(r"[^a-z0-9]+", "-", result.label.lower())[-SLUG_LENGTH:].strip("-") or "run" for result in results]
    return slugs if len(set(slugs)) == len(slugs) else [f"{number}-{slug}" for number, slug in enumerate(slugs)]


def saved(figure: Figure, out: Path, name: str) -> str:
    """Leaves out dates, so that the same results give the same bytes."""
    vector = out / f"{name}.svg"
    figure.savefig(vector, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    figure.savefig(out / f"{name}.png", metadata={"Software": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(vector.read_bytes()).decode()}"


def template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpt2block.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = lambda value: "" if value is None else format.figure(value)
    environment.filters["assignments"] = format.assignments
    environment.filters["since"] = series.since
    environment.filters["fine"] = format.fine
    environment.filters["diagnosis"] = format.diagnosis_text
    environment.globals["colours"] = canvas.STAGE_COLOURS
    return environment.get_template("page.html")
