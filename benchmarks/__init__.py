"""Measurements of the product. docs/benchmarks.md describes them."""
