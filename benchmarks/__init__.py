"""Race cloudckpt against its peers over a throttled link. Run with `python -m benchmarks`."""
