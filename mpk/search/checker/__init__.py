"""Checks that two programs compute the same function, by evaluating both at random points."""
