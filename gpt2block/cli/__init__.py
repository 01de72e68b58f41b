"""The command line. Only this package knows Hydra, and only it prints."""
