"""Llama-architecture safetensors (bf16) -> f16 GGUF. Needs only gguf + numpy."""

import json
import pathlib
import struct
import sys

import gguf
import numpy as np

src, out = pathlib.Path(sys.argv[1]), sys.argv[2]
c, tok, tc = (json.loads((src / f).read_text()) for f in ("config.json", "tokenizer.json", "tokenizer_config.json"))
H, KV, L = c["num_attention_heads"], c["num_key_value_heads"], c["num_hidden_layers"]
w = gguf.GGUFWriter(out, "llama")
w.add_context_length(c["max_position_embeddings"])
w.add_embedding_length(c["hidden_size"])
w.add_block_count(L)
w.add_feed_forward_length(c["intermediate_size"])
w.add_head_count(H)
w.add_head_count_kv(KV)
w.add_rope_freq_base(c["rope_theta"])
w.add_rope_dimension_count(c["hidden_size"] // H)
w.add_layer_norm_rms_eps(c["rms_norm_eps"])
w.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
vocab = sorted(tok["model"]["vocab"], key=tok["model"]["vocab"].get)
special = {t["id"] for t in tok["added_tokens"]}
w.add_tokenizer_model("gpt2")
w.add_tokenizer_pre("smollm")
w.add_token_list(vocab)
w.add_token_types([3 if i in special else 1 for i in range(len(vocab))])
w.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tok["model"]["merges"]])
w.add_bos_token_id(c["bos_token_id"])
w.add_eos_token_id(c["eos_token_id"])
w.add_add_bos_token(False)
w.add_chat_template(tc["chat_template"])
raw = (src / "model.safetensors").read_bytes()
n = struct.unpack("<Q", raw[:8])[0]
head = json.loads(raw[8 : 8 + n])
head.pop("__metadata__", None)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, L)
for k, m in head.items():
    assert m["dtype"] == "BF16"
    a, b = m["data_offsets"]
    t = (np.frombuffer(raw, "<u2", (b - a) // 2, 8 + n + a).astype("<u4") << 16).view("<f4").reshape(m["shape"])
    if h := {"q_proj": H, "k_proj": KV}.get(k.split(".")[-2]):
        t = t.reshape(h, 2, -1, t.shape[1]).swapaxes(1, 2).reshape(t.shape)
    w.add_tensor(names.get_name(k, try_suffixes=(".weight",)), t.astype("<f2") if t.ndim == 2 else t)
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
