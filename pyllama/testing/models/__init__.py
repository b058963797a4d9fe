"""Tiny models with random weights, for tests that need no download."""
