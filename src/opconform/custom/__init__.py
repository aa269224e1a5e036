"""Users' own operators. Importing this package does not import torch."""
