"""From data files to token sequences, and the plan that packs them."""
