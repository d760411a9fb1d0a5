"""Change saved checkpoints, and check what is read from them."""

import json
import shutil
from contextlib import contextmanager

from safetensors.torch import load_file, save_file


def copy_checkpoint(directory, tmp_path):
    return shutil.copytree(directory, tmp_path / "checkpoint")


@contextmanager
def edit_json(path):
    fields = json.loads(path.read_text())
    yield fields
    path.write_text(json.dumps(fields))


@contextmanager
def edit_tensors(directory, **config):
    tensors = load_file(directory / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    yield tensors
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, directory / "model.safetensors"
    )
    with edit_json(directory / "config.json") as fields:
        fields.update(config)


def assert_matches_model(checkpoint, model):
    state = model.state_dict()
    assert set(checkpoint.names) == set(state)
    for name, tensor in state.items():
        assert checkpoint.read(name).equal(tensor.float()), name
        rows = tensor.float().reshape(-1, tensor.shape[-1])
        start, stop = len(rows) // 3, len(rows) - len(rows) // 5
        assert checkpoint.read_rows(name, start, stop).equal(rows[start:stop]), name
