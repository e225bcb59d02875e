"""What plugins share of PyTorch's devices: how to find them, and their TF32 switches."""
