"""Usage: llm.py REVISION FILE. Writes SmolLM2-135M-Instruct as GGUF, with no need of torch."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q8 = gguf.GGMLQuantizationType.Q8_0


def fetch(name):
    return Path(hf_hub_download(MODEL, name, revision=sys.argv[1])).read_bytes()


def tensors(stored):
    """A safetensors file of bfloat16, which is the upper half of a float32."""
    start = 8 + int.from_bytes(stored[:8], "little")
    for name, about in json.loads(stored[8:start]).items():
        if name != "__metadata__":
            assert about["dtype"] == "BF16", about
            first, past = about["data_offsets"]
            halves = np.frombuffer(stored, "<u2", (past - first) // 2, start + first)
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(about["shape"])


def add_shape(out, config):
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(out, config):
    tokenizer = json.loads(fetch("tokenizer.json"))
    vocabulary, kinds = tokenizer["model"]["vocab"], gguf.TokenType
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(json.loads(fetch("tokenizer_config.json"))["chat_template"])


def add_weights(out, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in tensors(fetch("model.safetensors")):
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, where transformers pairs a head's two halves.
            halves = weights.reshape(count, 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        theirs = names.get_name(name, try_suffixes=(".weight",))
        if weights.ndim == 1:
            out.add_tensor(theirs, weights)
        else:
            out.add_tensor(theirs, gguf.quantize(weights, Q8), raw_dtype=Q8)


def main():
    out, config = gguf.GGUFWriter(sys.argv[2], "llama"), json.loads(fetch("config.json"))
    for add in (add_shape, add_tokenizer, add_weights):
        add(out, config)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


main()
