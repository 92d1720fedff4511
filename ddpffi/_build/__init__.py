"""Finding or building the library and its torch plug-in, without importing torch."""
