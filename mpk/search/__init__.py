"""The equivalence checker and the superoptimizer."""
