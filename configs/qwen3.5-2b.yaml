# 3.5 GiB of text weights. Its template has thinking off by default. The parsers are named only as in vLLM's recipe:
# jaxserve would recognise them from the template.
model: Qwen/Qwen3.5-2B
tensor-parallel-size: 1
max-model-len: 8192
gpu-memory-utilization: 0.8
reasoning-parser: qwen3
enable-auto-tool-choice: true
tool-call-parser: qwen3_coder
enable-prefix-caching: true
enforce-eager: true
