# 47 GiB of text weights: for one 80 GB GPU.
model: google/gemma-4-26B-A4B-it
max-model-len: auto
