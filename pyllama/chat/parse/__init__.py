"""Tokens back to a message: its reasoning, its content and its tool calls."""
