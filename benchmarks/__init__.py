"""pyllama beside its rivals. Run `benchmarks/run`; docs/performance.md has the method."""
