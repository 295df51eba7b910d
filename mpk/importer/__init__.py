"""From torch and transformers to the tensor dialect, and from checkpoints to named weights."""
