"""The parts of `netcheck` that need torch.distributed."""
