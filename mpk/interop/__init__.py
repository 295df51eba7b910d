"""mpk as a part of another xDSL compiler."""
