"""A run from its options to its reports. The command line and the pytest plugin both build on this package."""
