"""Activations, and the softmaxes."""
