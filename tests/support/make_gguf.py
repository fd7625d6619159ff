"""Writes a SmolLM2 model as the file that llama.cpp reads. `.ci/model` runs it in its own environment."""

import json
import sys
from pathlib import Path

import gguf
import numpy
from huggingface_hub import snapshot_download


def tensors(file):
    """A safetensors file of bfloat16, which is the upper half of a float32."""
    data = numpy.memmap(file, mode="r")
    start = 8 + int.from_bytes(data[:8], "little")
    for name, about in json.loads(bytes(data[8:start])).items():
        if name != "__metadata__":
            first, last = about["data_offsets"]
            halves = data[start + first : start + last].view("<u2").astype("<u4")
            yield name, (halves << 16).view("<f4").reshape(about["shape"])


def main(name, target):
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    config, tokenizer = (
        json.loads((folder / each).read_bytes()) for each in ("config.json", "tokenizer.json")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    draft = Path(target).with_suffix(".part")
    out = gguf.GGUFWriter(draft, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {each["content"] for each in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, weights in tensors(folder / "model.safetensors"):
        if count := heads.get(
            key.split(".")[-2]
        ):  # llama.cpp rotates neighbours, not the two halves of a head.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        out.add_tensor(
            names.get_name(key, (".weight",)), weights.astype("<f2") if weights.ndim > 1 else weights
        )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    draft.replace(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
