"""From torch, transformers and the tile language to the tensor dialect."""
