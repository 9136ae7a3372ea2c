"""Models of clusters and devices, which the tests and the benchmarks share."""
