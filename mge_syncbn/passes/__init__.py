"""Graph transformations, in the order they run: simplify, autodiff, partition, precision, fuse."""
