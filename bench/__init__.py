"""Benchmarks: run `pytest bench`, and see `pytest bench --help` under "capsule benchmarks"."""
