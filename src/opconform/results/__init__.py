"""What a run stores. No torch."""
