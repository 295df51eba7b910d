"""A model's files or loaded weights: its config, tokenizer, adapters and named weights."""
