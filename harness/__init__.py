"""What the tests and the benchmarks share. Neither of them imports the other."""
