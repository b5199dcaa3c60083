"""The .samediff format: a zip of JSON and safetensors, from which no code is ever run."""
