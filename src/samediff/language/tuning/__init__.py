"""Teaching a language model: its data, its loss, and the files that keep the result."""
