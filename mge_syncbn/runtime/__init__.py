"""Compiling plans to machine code, and running them."""
