"""`--strict`: what a green test failed to prove."""
