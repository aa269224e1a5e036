"""Known failures: patterns over cases, and the file that holds them. No torch."""
