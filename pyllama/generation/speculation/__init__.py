"""Drafting with a smaller model: its context, and the policy that decides when that pays."""
