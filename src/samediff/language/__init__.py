"""Language models: a graph, with the tokenizer and the settings that lie beside it."""
