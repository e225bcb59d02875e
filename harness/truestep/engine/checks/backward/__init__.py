"""Whether gradients are the derivative of their forward pass, judged a piece at a time."""
