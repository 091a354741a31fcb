"""Hold the model against real GPUs: time kernels, read counters, score predictions, fit constants."""
