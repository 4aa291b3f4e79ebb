"""The benchmark. bench/run is its entry; docs/performance.md has the commands and the method."""
