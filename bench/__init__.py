"""The benchmark. bench/run is its entry; docs/development.md has the commands and the method."""
