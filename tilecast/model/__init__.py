"""The analytical model: workload -> schedule -> launches -> timing -> estimate."""
