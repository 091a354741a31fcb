"""The papers' claims, put to the test."""
