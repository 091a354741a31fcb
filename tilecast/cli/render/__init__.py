"""Show answers at the terminal, and draw them."""
