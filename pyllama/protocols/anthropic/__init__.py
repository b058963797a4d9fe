"""Anthropic's `/v1/messages`, in which a message is a list of content blocks."""
