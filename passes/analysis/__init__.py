"""What passes and the printer work out from the IR, without changing it."""
