"""Times variants against each other. docs/reference/timing.md gives the method."""
