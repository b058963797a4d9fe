"""Models, their vocabularies and adapters, and their files."""
