"""The models, and the packed forward pass that they share."""
