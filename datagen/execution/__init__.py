"""Running jobs: in this machine's worker processes, or on a Ray cluster."""
