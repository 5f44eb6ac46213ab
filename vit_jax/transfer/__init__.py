"""Building on another model: probes, fine-tuning, LoRA and distillation."""
