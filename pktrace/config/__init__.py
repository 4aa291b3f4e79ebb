"""What a host's namespaces are configured to do: read by the collector, and evaluated by the analysis."""
