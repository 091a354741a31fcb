"""Answers in words: verdicts, the terms of the gap to the ideal, and remedies."""
