"""Process images: dumping a tree of processes with CRIU, and restoring copies of it that share their memory."""
