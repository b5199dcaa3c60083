"""Low-rank adapters (LoRA): a frozen weight, and the product of two thin trainable matrices."""
