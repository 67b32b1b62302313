"""Writes a Llama's weights for llama-bench, in bf16: `to_gguf.py MODEL_FOLDER OUTPUT.gguf`.

The tokenizer is left out, since llama-bench feeds the model random tokens.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file


def interleaved(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers rotates a head's two halves against each other, and llama.cpp its neighbours."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape)


def main(folder: Path, output: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("q_proj.weight"):
            weight = interleaved(weight, config["num_attention_heads"])
        if name.endswith("k_proj.weight"):
            weight = interleaved(weight, config["num_key_value_heads"])
        their_name = names.get_name(name, try_suffixes=[".weight"])
        if weight.dim() == 1:
            writer.add_tensor(their_name, weight.float().numpy())
        else:
            data = weight.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(their_name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
