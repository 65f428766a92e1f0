"""The decoder on llama.cpp, through its C interface, from a GGUF that it quantised itself."""

import ctypes
import os
from functools import partial
from pathlib import Path

import gguf
import llama_cpp as lib
import numpy as np

from benchmarks.decoder import FORMATS, cached
from benchmarks.engines import cores
from examples import chat

_QUIET = lib.llama_log_callback(lambda level, text, data: None)
lib.llama_log_set(_QUIET, None)
lib.llama_backend_init()


def load(model: str, format: str, every: bool):
    path = file_of(model, format)
    weights = lib.llama_model_load_from_file(os.fsencode(path), lib.llama_model_default_params())
    if not weights:
        raise RuntimeError(f"llama.cpp cannot load {path}")
    flashes = [False] if every else [False, True]  # the more exact is enough to judge quality
    return [Context(weights, flash, every) for flash in flashes]


def weight_bytes(model: str, format: str, every: bool) -> int:
    return sum(int(each.n_bytes) for each in gguf.GGUFReader(file_of(model, format)).tensors)


class Context:
    def __init__(self, weights, flash_attention: bool, every: bool) -> None:
        settings = lib.llama_context_default_params()
        settings.n_ctx = settings.n_batch = chat.ROOM
        settings.n_threads = settings.n_threads_batch = cores()
        settings.flash_attn_type = int(flash_attention)
        self.context, self.every = lib.llama_init_from_model(weights, settings), every
        self.batch = lib.llama_batch_init(chat.ROOM, 0, 1)
        self.vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(weights))

    def __call__(self, ids: np.ndarray, at: int) -> np.ndarray:
        lib.llama_memory_seq_rm(lib.llama_get_memory(self.context), 0, at, -1)
        batch, count = self.batch, len(ids)
        batch.n_tokens = count
        for i, token in enumerate(ids.tolist()):
            batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, at + i, 1
            batch.seq_id[i][0], batch.logits[i] = 0, self.every or i == count - 1
        if status := lib.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        shape = (count, self.vocabulary) if self.every else (self.vocabulary,)
        return np.ctypeslib.as_array(lib.llama_get_logits(self.context), shape)


def file_of(model: str, format: str) -> Path:
    wide = cached(model, "F32.gguf", partial(_write, model))
    name = f"{FORMATS[format]}-{lib.__version__}.gguf"
    return wide if format == "float32" else cached(model, name, partial(_quantize, wide, format))


def _quantize(source: Path, format: str, path: Path) -> None:
    settings = lib.llama_model_quantize_default_params()
    settings.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{FORMATS[format]}")
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantise {source}")


def _write(model: str, path: Path) -> None:
    config, file = chat.read_config(model), gguf.GGUFWriter(path, "llama")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    size, frequencies = chat.head_size(config), chat.frequencies(config)
    file.add_tokenizer_model("none")
    file.add_vocab_size(config["vocab_size"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_block_count(layers)
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(heads)
    file.add_head_count_kv(config.get("num_key_value_heads") or heads)
    file.add_key_length(size)
    file.add_value_length(size)
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_dimension_count(size)
    file.add_rope_freq_base(base := frequencies[1] ** -(size / 2))
    slowing = base ** -np.arange(0, 1, 2 / size) / frequencies
    if not np.allclose(slowing, 1):
        file.add_tensor("rope_freqs.weight", slowing.astype(np.float32))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, array in chat.read_weights(model, widen=True).items():
        if ".q_proj." in name or ".k_proj." in name:  # it rotates neighbours, not halves
            halves = array.reshape(-1, 2, size // 2, *array.shape[1:])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if not (name == "lm_head.weight" and config.get("tie_word_embeddings")):
            file.add_tensor(names.get_name(name, (".weight", ".bias")), array)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
