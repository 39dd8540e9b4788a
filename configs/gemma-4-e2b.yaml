# 8.6 GiB of text weights.
model: google/gemma-4-E2B-it
max-model-len: 32768
