"""What a script saves, and the averaged copies that it keeps of its weights."""
