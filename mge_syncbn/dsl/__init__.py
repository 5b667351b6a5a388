"""MegEngine's `(inputs, f, c)` dialect: what it allows, recording a body, and typing the record."""
