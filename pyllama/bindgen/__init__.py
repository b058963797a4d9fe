"""The binding generator."""
