"""Input tensors: seeded values, layouts and poison."""
