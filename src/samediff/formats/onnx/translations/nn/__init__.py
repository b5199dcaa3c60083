"""The layers of neural networks, plain and fused."""
