"""A bounded history of changes to the configuration, from the notifications of the kernel."""
