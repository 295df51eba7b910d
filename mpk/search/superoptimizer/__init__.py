"""Searches for a faster program that computes the same function. docs/search.md gives an overview."""
