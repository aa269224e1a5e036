"""Resizing, sampling grids and pixel shuffles."""
