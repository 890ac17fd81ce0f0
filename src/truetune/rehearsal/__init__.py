"""A few steps of a real recipe, then every check: before the cluster is paid for."""
