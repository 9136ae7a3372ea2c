"""Embed a Parquet column of text with a small PyTorch model that each worker loads once.

    python examples/embed_parquet.py reviews.parquet embedded.parquet --column text

Needs PyTorch and dask[dataframe]. The model is untrained; put your own in `load`.
"""

import argparse
import zlib

import dask.dataframe as dd
import numpy as np
import pandas as pd
import torch
from distributed import Client

import dask_hybrid as dh

WORDS, WIDTH = 4096, 32
COLUMNS = [f"embedding_{i}" for i in range(WIDTH)]


def load(device):
    weights = torch.randn(WORDS, WIDTH, generator=torch.Generator().manual_seed(0))
    return torch.nn.EmbeddingBag.from_pretrained(weights, mode="mean").to(device)


@dh.hybrid(arrays="torch", setup=load)  # NumPy arrays arrive as tensors on the model's device
def embed(model, tokens, offsets):
    with torch.inference_mode():
        return torch.nn.functional.normalize(model(tokens, offsets))


def embed_partition(table, column):
    texts = [text.lower().split() for text in table[column].fillna("")]
    tokens = np.array([zlib.crc32(word.encode()) % WORDS for text in texts for word in text], int)
    offsets = np.cumsum([0, *map(len, texts)])[:-1]
    return pd.concat([table, pd.DataFrame(embed(tokens, offsets), table.index, COLUMNS)], axis=1)


def embed_parquet(source, target, column):
    table = dd.read_parquet(source)
    # With meta=, Dask does not call the function, and so load the model, on the client.
    meta = dict(table.dtypes) | dict.fromkeys(COLUMNS, "float32")
    table.map_partitions(embed_partition, column, meta=meta).to_parquet(target)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a Parquet file or folder")
    parser.add_argument("target", help="the Parquet folder to create")
    parser.add_argument("--column", default="text")
    parser.add_argument("--scheduler", help="its address; by default this machine is used")
    options = parser.parse_args(arguments)
    with Client(options.scheduler or dh.HybridCluster(plugin=False)) as client:
        client.register_plugin(dh.HybridScheduler())
        embed_parquet(options.source, options.target, options.column)
        print(dh.status(client))


if __name__ == "__main__":
    main()
