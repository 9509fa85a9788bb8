"""The cases. Each makes its own topics and groups, so that they can share a cluster."""
