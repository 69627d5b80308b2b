"""The callback, the data schedule, LoRA presets and the tower cache."""
