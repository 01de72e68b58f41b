"""Nsight Systems: how it is launched, and how its SQLite export is read."""

import contextlib
import sqlite3
from pathlib import Path

from gpt2block.native import tools
from gpt2block.native.tools import ToolError
from gpt2block.profiling.capture import Activity, Trace, literal

REPORT, EXPORT = "timeline.nsys-rep", "timeline.sqlite"
OPTIONS = (
    "--trace=cuda,nvtx",
    "--cuda-graph-trace=node",  # or a replay is one bar
    "--capture-range=cudaProfilerApi",
    "--capture-range-end=stop",
    "--sample=none",
    "--cpuctxsw=none",
    "--wait=primary",  # not for the compilers that PyTorch keeps running
    "--force-overwrite=true",
)
KERNELS, LAUNCHES, RANGES = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME", "NVTX_EVENTS"
TRANSFERS = {"CUPTI_ACTIVITY_KIND_MEMSET": "memset", "CUPTI_ACTIVITY_KIND_MEMCPY": "memcpy"}


def prefix(folder: Path) -> list[str | Path]:
    return [tools.find("nsys"), "profile", *OPTIONS, f"--output={literal(folder / Path(REPORT).stem)}"]


def export(folder: Path, ended: tools.Exit, limit: float) -> Path:
    report, database = folder / REPORT, folder / EXPORT
    if not report.exists():
        if (stream := report.with_suffix(".qdstrm")).exists() or "Importer" in ended.output:
            raise ToolError(
                "nsys recorded a .qdstrm and could not make a report of it. Its importer needs libdw.so.1: install "
                f"that (apt install libdw1) and run again, or import {stream.name} in the Nsight Systems GUI."
            )
        raise ToolError(f"nsys left no report. Try a newer Nsight Systems, or profile=torch. {ended.remarks}")
    options = "--type=sqlite", "--force-overwrite=true", f"--output={database.absolute()}"
    exported = tools.run("nsys", "export", *options, report.absolute(), limit=limit)
    if exported.status or not database.exists():
        raise ToolError(f"nsys could not export {report}. Open it in the Nsight Systems GUI. {exported}")
    return database


def read(database: Path) -> Trace:
    try:
        with contextlib.closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            connection.row_factory = sqlite3.Row
            return trace_in(connection)
    except (sqlite3.Error, LookupError) as error:
        raise ToolError(f"{database.name} cannot be read ({error}). Open {REPORT} in the GUI.") from error


def trace_in(connection: sqlite3.Connection) -> Trace:
    tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}

    def rows(table: str) -> list[sqlite3.Row]:
        """nsys leaves out a table that would be empty."""
        return connection.execute(f"SELECT * FROM {table}").fetchall() if table in tables else []

    strings = {row["id"]: row["value"] for row in rows("StringIds")}
    named = [(strings[row["demangledName"]], row) for row in rows(KERNELS)]
    if not named:
        raise ToolError(
            "nsys traced no kernels, as happens when it is older than the driver. Install a newer Nsight Systems, "
            "or use profile=torch."
        )
    named += [(name, row) for table, name in TRANSFERS.items() for row in rows(table)]
    launches = {row["correlationId"]: row["start"] for row in rows(LAUNCHES)}
    activities = [
        Activity(name, row["start"], row["end"], launches.get(row["correlationId"], row["start"]))
        for name, row in named
    ]
    ranges = [
        Activity(row["text"] or strings.get(row["textId"], ""), row["start"], row["end"])
        for row in rows(RANGES)
        if row["end"] is not None
    ]
    if not ranges:
        raise ToolError("nsys traced no NVTX ranges, so no kernel has a stage. If NVTX_DISABLE is set, unset it.")
    return Trace("nsys", ranges, activities)
