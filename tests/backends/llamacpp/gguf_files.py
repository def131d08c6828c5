"""Writes a Llama or a Gemma 2 as a GGUF file with the `gguf` package, and quantizes it with llama.cpp."""

import ctypes
import json

import gguf


def write_gguf(path, model, tokenizer, pre_tokenizer="gpt-2"):
    """In F16. `tokenizer` is byte-level BPE, or a SentencePiece processor.

    Only a Llama is the same model in both libraries.
    """
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    if window := getattr(config, "sliding_window", None):
        writer.add_sliding_window(window)
    if hasattr(tokenizer, "backend_tokenizer"):
        _add_byte_pairs(writer, tokenizer, config.vocab_size, pre_tokenizer)
    else:
        _add_pieces(writer, tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight = weight.detach().cpu()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Rotary pairs are a head's two halves in transformers, and neighbours in llama.cpp.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_byte_pairs(writer, tokenizer, size, pre_tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    types = [
        gguf.TokenType.CONTROL if id_ in special else gguf.TokenType.NORMAL for id_ in range(len(tokens))
    ]
    padding = range(len(tokens), size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens + [f"[PAD{id_}]" for id_ in padding])
    writer.add_token_types(types + [gguf.TokenType.UNUSED] * len(padding))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id or 0)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _add_pieces(writer, pieces):
    def kind(id_):
        tests = {"UNKNOWN": pieces.is_unknown, "CONTROL": pieces.is_control, "BYTE": pieces.is_byte}
        return gguf.TokenType[next((name for name, test in tests.items() if test(id_)), "NORMAL")]

    ids = range(len(pieces))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(id_) for id_ in ids])
    writer.add_token_scores([pieces.get_score(id_) for id_ in ids])
    writer.add_token_types([kind(id_) for id_ in ids])


def quantize(source, kind):
    """A copy beside `source` in a type such as Q8_0."""
    import llama_cpp

    target = source.with_name(f"{source.stem}.{kind}.gguf")
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(parameters)) == 0
    return target
