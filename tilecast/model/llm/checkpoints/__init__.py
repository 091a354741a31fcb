"""From a preset or a checkpoint's config to a model's description."""
