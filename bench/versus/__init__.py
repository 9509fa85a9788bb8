"""Millrace and Apache Kafka, side by side. `bench/compare` runs it, and docs/benchmarking.md has the method."""
