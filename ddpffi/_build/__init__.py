"""Finding or building the library for the installed torch, without importing torch."""
