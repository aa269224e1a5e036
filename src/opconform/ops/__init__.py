"""Each operator's reference and error bounds."""
