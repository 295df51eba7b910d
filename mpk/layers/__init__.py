"""The layer API: a kernel built layer by layer, with the calls of Mirage MPK's first release."""
