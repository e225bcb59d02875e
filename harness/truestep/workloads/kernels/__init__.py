"""Models that call today's kernels, at sizes that cross the usual tiles.

Some dimensions are odd and above 256, sums run over hundreds of terms, and indices pass 255.
"""
