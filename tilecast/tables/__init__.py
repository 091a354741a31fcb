"""Users' tables and sweeps in, CSV and JSON out."""
