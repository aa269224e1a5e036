"""The self-test: it runs faulty kernels, which a suite should catch, and correct ones, which it must pass."""
