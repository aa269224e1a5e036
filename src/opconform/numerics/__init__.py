"""How a result is compared with the reference."""
