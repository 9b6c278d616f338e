"""selfsight beside what users would pick instead. See docs/benchmarks.md."""
