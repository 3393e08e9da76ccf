"""The transport for replicas that are one job. It syncs over process groups."""
