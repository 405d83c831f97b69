"""Sending an image to many hosts down pipelined chains, over RDMA or TCP. Nothing here imports torch."""
