"""Size a fleet for traffic: screen plans in closed form, confirm the best by simulation, and launch it."""
