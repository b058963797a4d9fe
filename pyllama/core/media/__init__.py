"""Pictures, and how they stand among the tokens of a sequence."""
