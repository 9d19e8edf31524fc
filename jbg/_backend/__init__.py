"""How work is run: the code that knows the device and the version of JAX."""
