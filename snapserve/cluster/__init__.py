"""Deployments across the nodes of a cluster. `snapserve_ray` gives it Ray; nothing here imports that."""
