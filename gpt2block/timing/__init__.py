"""Times contenders against each other. docs/timing.md gives the method."""
