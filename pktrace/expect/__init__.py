"""--expect: assertions on a trace."""
