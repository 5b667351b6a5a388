"""How ranks talk: one small protocol, over MPI, MegEngine or torch.distributed."""
