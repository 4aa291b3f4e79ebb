"""The records that pass from the collector to the analysis, and their file format."""
