"""Calling the C ABI: loading it, converting arguments and errors, and owning handles."""
