"""Checks that only the targets of plain PyTorch have."""
