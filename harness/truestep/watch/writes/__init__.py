"""Keeping a watched script's writes away from the user's files.

Every Python of a watched command loads this folder as it starts, so it imports nothing but itself
and the standard library.
"""
