"""Fit constants to timings: the built-in profiles', or a user's."""
