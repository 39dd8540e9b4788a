import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file


def with_nan_token(folder):
    """Makes the embedding of token 0 in a seeded `llama` NaN. That token is also what pads a step."""
    shard = folder / "model-00001-of-00002.safetensors"
    tensors = load_file(shard)
    tensors["model.embed_tokens.weight"][0] = np.nan
    save_file(tensors, shard)
    return folder
