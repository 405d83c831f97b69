"""One host: the node agent, its replicas and the gateway. Nothing here imports vLLM or torch."""
