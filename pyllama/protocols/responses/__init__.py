"""OpenAI's `/v1/responses`, in which a chat is a flat list of items and not of messages."""
