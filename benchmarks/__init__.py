"""`python -m benchmarks` runs these. docs/performance.md has the method and the figures."""
