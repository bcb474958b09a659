"""The C wait-counter backend and its ctypes binding."""
