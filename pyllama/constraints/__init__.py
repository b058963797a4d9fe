"""Keeping generated text inside a grammar or a JSON schema."""
