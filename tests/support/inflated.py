"""Makes a tiny export's experts large, far faster than exporting large ones."""

import numpy as np
import onnx


def inflate_experts(directory, total_bytes):
    """Widen every expert by repeating its own bytes. The weight file's checksums no longer hold."""
    model = onnx.load(directory / "model.onnx", load_external_data=False)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    # Each array of a QMoE node, with its axis along the experts' width.
    arrays = [
        (tensors[node.input[position]], axis)
        for node in model.graph.node
        if node.op_type == "QMoE"
        for position, axis in ((2, 1), (3, 1), (5, 2), (6, 2))
    ]
    external_entries = [{entry.key: entry for entry in tensor.external_data} for tensor, _ in arrays]
    factor = total_bytes // sum(int(external_entry["length"].value) for external_entry in external_entries)
    with (directory / "model.onnx.data").open("r+b") as file:
        for (tensor, axis), external_entry in zip(arrays, external_entries, strict=True):
            file.seek(int(external_entry["offset"].value))
            stored = file.read(int(external_entry["length"].value))
            rows = np.frombuffer(stored, np.uint8).reshape(*tensor.dims[:axis], -1)
            external_entry["offset"].value = str(file.seek(-file.seek(0, 2) % 64, 2))
            external_entry["length"].value = str(file.write(np.tile(rows, factor).data))
            tensor.dims[axis] *= factor
    del model.graph.value_info[:]
    onnx.save(model, directory / "model.onnx")
