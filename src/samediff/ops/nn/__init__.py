"""The layers, activations and losses of neural networks."""
