"""Write `qwen3-wide` for llama.cpp, with random Q4_K blocks for the experts and Q6_K for the other matrices.

python -m benchmarks.memory.large_gguf FILE.gguf     (needs llama.cpp's Python package, gguf)
"""

import sys

import gguf
import numpy as np

LAYERS, EXPERTS, TOP_K, HIDDEN, INNER, HEADS, KV_HEADS, HEAD, WORDS = (
    48,
    256,
    8,
    2048,
    768,
    32,
    4,
    128,
    151936,
)
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
random = np.random.default_rng(0)


def blocks(kind: gguf.GGMLQuantizationType, shape: tuple[int, ...], deviation: float = 0.015) -> np.ndarray:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.frombuffer(bytearray(random.bytes(np.prod(shape) // values * size)), np.uint8).reshape(-1, size)
    if kind == Q4_K:  # a step and an offset, and then the same two multipliers of 63 for every run of values
        data[:, :4] = (np.array([1, 7.5]) * deviation / 4.6 / 63).astype(np.float16).view(np.uint8)
        data[:, 4:16] = 255
    else:
        data[:, -2:] = np.array([deviation / 18.5 / 74], np.float16).view(np.uint8)
    return data.reshape(*shape[:-1], -1)


def write(path: str) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(LAYERS)
    writer.add_context_length(32768)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(3 * HIDDEN)
    writer.add_expert_feed_forward_length(INNER)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(TOP_K)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([b"t%d" % i for i in range(WORDS - 256)] + [b"<0x%02X>" % i for i in range(256)])
    writer.add_token_types([1] * (WORDS - 256) + [6] * 256)

    # Every layer has the same matrices but for its router, each in its own offset in the file.
    up, down = blocks(Q4_K, (EXPERTS, INNER, HIDDEN)), blocks(Q4_K, (EXPERTS, HIDDEN, INNER))
    shapes = {"q": (HEADS * HEAD, HIDDEN), "output": (HIDDEN, HEADS * HEAD)}
    shapes |= dict.fromkeys("kv", (KV_HEADS * HEAD, HIDDEN))
    matrices = {f"attn_{name}": (blocks(Q6_K, shape), Q6_K) for name, shape in shapes.items()}
    matrices |= {"ffn_gate_exps": (up, Q4_K), "ffn_up_exps": (up, Q4_K), "ffn_down_exps": (down, Q4_K)}
    norms = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN, "attn_q_norm": HEAD, "attn_k_norm": HEAD}
    writer.add_tensor("token_embd.weight", blocks(Q4_K, (WORDS, HIDDEN), 4), raw_dtype=Q4_K)
    writer.add_tensor("output.weight", blocks(Q6_K, (WORDS, HIDDEN)), raw_dtype=Q6_K)
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    for layer in range(LAYERS):
        router = 0.015 * random.standard_normal((EXPERTS, HIDDEN), np.float32)
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
        for name, size in norms.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(size, np.float32))
        for name, (data, kind) in matrices.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(sys.argv[1])
