"""The stages and the whole layer as text and pictures. `python -m graphs` rewrites them."""
