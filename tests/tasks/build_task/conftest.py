"""pytest does not look into a folder that is named `build`, so the tests of task=build lie here."""
