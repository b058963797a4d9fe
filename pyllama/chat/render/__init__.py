"""Messages and tools to a prompt, through the chat template of a model."""
