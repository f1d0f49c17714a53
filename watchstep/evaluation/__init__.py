"""The benchmarks, and the comparison of many runs."""
