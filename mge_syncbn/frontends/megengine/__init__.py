"""Operations on MegEngine tensors: our kernels through the bridge, or its own ops."""
