"""The store, its images, and the ways in and out of them. Only the modules on live tensors need torch."""
