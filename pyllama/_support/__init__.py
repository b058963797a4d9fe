"""Small helpers that all of pyllama shares, and that are no part of its API."""
