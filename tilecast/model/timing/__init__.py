"""The timing core: the only place where a launch and a GPU become time."""
