"""Following a pass piece by piece: each distinct call, and what must hold in all of them."""
