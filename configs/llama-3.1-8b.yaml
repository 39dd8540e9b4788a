# 15 GiB of weights. The model is gated: accept its licence and set HF_TOKEN.
model: meta-llama/Llama-3.1-8B-Instruct
max-model-len: auto
