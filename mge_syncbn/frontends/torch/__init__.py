"""Operations on PyTorch tensors."""
