"""Recorded, saved and published timings."""
