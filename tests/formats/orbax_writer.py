"""Writes Orbax's layout with TensorStore, which is what Orbax itself writes its arrays with."""

import json

import numpy as np
import tensorstore as ts

ZSTD = {"name": "zstd", "configuration": {"level": 1}}
LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


def write_orbax(folder, arrays, chunk, *, ocdbt=False, version=2, compress=True, every_chunk=True, **metadata):
    """A flat tree of arrays with square chunks. With OCDBT, small nodes give a tree of several levels."""
    files = {"driver": "file", "path": f"{folder}/", "file_io_sync": False}
    config = {"max_inline_value_bytes": 30, "max_decoded_node_bytes": 300}
    store = ts.KvStore.open({"driver": "ocdbt", "base": files, "config": config} if ocdbt else files).result()
    with ts.Transaction() as transaction:
        for name, array in arrays.items():
            own = _zarr2(array, chunk, compress) if version == 2 else _zarr3(array, chunk, compress)
            spec = {
                "driver": "zarr" if version == 2 else "zarr3",
                "metadata": own | metadata,
                "store_data_equal_to_fill_value": every_chunk,
            }
            opening = ts.open(spec, kvstore=store / (name and f"{name}/"), create=True, transaction=transaction)
            opening.result().write(array.astype(array.dtype.newbyteorder("="))).result()
    value = {"value_type": "jax.Array", "skip_deserialize": False}
    leaves = {
        repr((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value} for name in arrays
    }
    about = {"use_ocdbt": ocdbt, "use_zarr3": version == 3, "store_array_data_equal_to_fill_value": every_chunk}
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": leaves} | about))
    return folder


def _zarr2(array, chunk, compress):
    dtype = array.dtype.str if issubclass(array.dtype.type, np.number | np.bool_) else array.dtype.name
    compressor = {"id": "zstd", "level": 1} if compress else None
    return {"shape": array.shape, "chunks": [chunk] * array.ndim, "dtype": dtype, "compressor": compressor}


def _zarr3(array, chunk, compress):
    """Each key holds two chunks in each dimension, and an index of them."""
    inner = {"chunk_shape": [chunk] * array.ndim, "codecs": [LITTLE, ZSTD] if compress else [LITTLE]}
    return {
        "shape": array.shape,
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [2 * chunk] * array.ndim}},
        "codecs": [{"name": "sharding_indexed", "configuration": inner}],
    }
