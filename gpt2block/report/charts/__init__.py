"""One module per chart. Each `draw` runs inside `canvas.style()`, and gives None if it has nothing to show."""
