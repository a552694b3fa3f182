"""The two sides of `benchmarks.release`: the same work, done by this project and by the release."""
