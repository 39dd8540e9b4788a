# A 135M-parameter chat model that runs on any laptop. Keys are the flags of `jaxserve serve`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
port: 8000
