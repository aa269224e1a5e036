"""The command line: one module for each command. None imports torch until it must."""
