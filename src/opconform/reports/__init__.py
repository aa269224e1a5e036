"""Reports, made from stored results alone. No torch."""
