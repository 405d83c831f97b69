"""Host and CUDA memory behind one interface. Nothing here knows about images."""
