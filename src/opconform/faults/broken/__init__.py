"""Faulty kernels, by operator family. The faults and their kinds are model-labelled."""
