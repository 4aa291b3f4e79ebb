"""The change to the configuration that lies behind a finding."""
