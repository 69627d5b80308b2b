"""Fine-tuning speed and memory beside stock transformers and PEFT."""
