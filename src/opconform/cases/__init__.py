"""What a case is. No torch."""
