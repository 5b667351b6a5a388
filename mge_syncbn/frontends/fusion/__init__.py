"""Fuse norms with the add and the activation that a model's own `forward` writes after them.

`rewrite` routes a function's operations through a `flow.Flow`. At run time the flow lets a norm
wait until something needs its output, and meanwhile folds an add and an activation into it.
`plans` gives modules their rewritten methods, and `report` follows them without data.
"""
