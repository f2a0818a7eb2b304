"""Benchmarks for bicrcl: the `bicrcl-bench` command."""
