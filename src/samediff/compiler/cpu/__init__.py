"""The CPU back end: a folder for each family of kernels, and the driver that launches them."""
