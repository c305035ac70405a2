"""Benchmarks of serrate beside its peers. Run `python -m benches --help`."""
