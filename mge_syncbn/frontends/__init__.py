"""Where operations meet real tensors: allocation, streams, autograd and modules."""
