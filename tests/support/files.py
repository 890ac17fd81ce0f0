"""Reads and edits what runs leave on the disk."""

import json

from safetensors.torch import load_file, save_file


def contents(path):
    """Return the bytes and the modification time of every file under `path`."""
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.rglob("*") if file.is_file()}


def weights(folder):
    return {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def weight_bytes(folder):
    return [file.read_bytes() for file in sorted(folder.glob("*.safetensors"))]


TIMED = ("seconds", "tflops_per_second", "mfu", "memory_bytes")


def figures(run):
    """Return the run's metrics without the times and the memory."""
    return [{key: value for key, value in line.items() if key not in TIMED} for line in run.metrics]


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    return content


def edit_tensors(folder, edit):
    (path,) = folder.glob("*.safetensors")
    tensors = weights(folder)
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def flip_a_bit(path, share=0.5):
    data = bytearray(path.read_bytes())
    data[int(share * len(data))] ^= 1
    path.write_bytes(data)
