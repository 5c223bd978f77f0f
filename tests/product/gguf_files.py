"""Reads a GGUF file into plain dictionaries, and writes them back, with the `gguf` package."""

import gguf
import numpy as np

Type = gguf.GGUFValueType


def read(path):
    """Keys map to (value, types...), and tensors to (data, type)."""
    file = gguf.GGUFReader(path)
    keys = {name: (field.contents(), *field.types) for name, field in file.fields.items() if name[:5] != "GGUF."}
    return keys, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in file.tensors}


def write(path, keys, tensors, **options):
    writer = gguf.GGUFWriter(path, keys["general.architecture"][0], **options)
    for name, value in keys.items():
        if name != "general.architecture":
            writer.add_key_value(name, *value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def floats(values):
    return np.asarray(values, np.float32), gguf.GGMLQuantizationType.F32


def join(tensors, joined, parts, suffix="weight"):
    """Replaces `parts` by one tensor with all their rows, in every layer that has them."""
    for layer in {name.split(".")[1] for name in tensors if name.startswith("blk.")}:
        names = [f"blk.{layer}.{part}.{suffix}" for part in parts]
        if all(name in tensors for name in names):
            data, kinds = zip(*map(tensors.pop, names), strict=True)
            assert len(set(kinds)) == 1
            tensors[f"blk.{layer}.{joined}.{suffix}"] = np.concatenate(data, -min(2, data[0].ndim)), kinds[0]
