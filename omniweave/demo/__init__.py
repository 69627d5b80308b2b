"""A small model and a small data set, both made offline, for `omniweave demo`."""
