"""llama.cpp for Python: a generated binding under an ownership layer."""
