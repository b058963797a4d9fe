"""JSON schemas: what they mean, what they cost, and matching them through llguidance."""
