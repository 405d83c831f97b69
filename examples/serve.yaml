# A ray.serve.llm application on snapserve. Run it with `serve run examples/serve.yaml`.
applications:
  - name: llm
    route_prefix: /
    import_path: snapserve_ray:build_openai_app # In place of ray.serve.llm:build_openai_app.
    args:
      llm_configs:
        - model_loading_config:
            model_id: chat
            model_source: HuggingFaceTB/SmolLM2-135M-Instruct
          engine_kwargs:
            max_model_len: 4096
          deployment_config:
            num_replicas: 2
          experimental_configs:
            snapserve_standby: 1 # Optional.
