"""The built-in suites, and what a TARGET means. No torch."""
