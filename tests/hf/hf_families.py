"""Every causal language model of transformers, at a tiny size."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# These need timm, an image, an audio codec or another model beside them.
_NOT_ALONE = {
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "git",
    "musicgen",
    "musicgen_melody",
}
FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - _NOT_ALONE)
VOCAB = 160
IMAGE = VOCAB - 1  # the token that stands for a piece of one
MOST_PARAMETERS = 5_000_000

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width"
    " embedding_dim attention_hidden_size input_embedding_size output_embedding_size"
    " out_hidden_size mamba_d_ssm hidden_size_global",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff n_inner d_ff"
    " ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    16: "head_dim d_head kv_channels v_head_dim global_head_dim linear_key_head_dim"
    " linear_value_head_dim hidden_size_per_layer_input index_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size"
    " mamba_chunk_size chunk_size laurel_rank sliding_window",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"
    " num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"
    " linear_num_key_heads linear_num_value_heads index_n_heads num_hidden_layers n_layer n_layers"
    " num_layers decoder_layers encoder_layers num_decoder_layers num_encoder_layers depth"
    " mamba_n_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_groups pad_token_id bos_token_id eos_token_id",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}

# What the sizes above do not settle.
_NO_ROUTER_LOSS = {"output_router_logits": False}  # transformers' own fails
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_SPECIAL = {
    **dict.fromkeys(["doge", "granitemoe", "granitemoe_swa", "granitemoeshared"], _NO_ROUTER_LOSS),
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MULTIMODAL_ROPE}},
    "cpmant": {"dim_ff": 96, "dim_head": 16},
    "dbrx": _NO_ROUTER_LOSS
    | {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"logits_scaling": 3.0},
    "granitemoehybrid": _NO_ROUTER_LOSS,
    "kimi_linear": {"linear_num_heads": 4, "linear_head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 16},
    "qwen4_exp_text": {
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
    },
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 4,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "qwen2_5_vl": {"image_token_id": IMAGE, "vision_start_token_id": IMAGE - 1},
    "qwen2_5_vl_text": {"rope_parameters": _MULTIMODAL_ROPE},
    "qwen3_vl": {"image_token_id": IMAGE, "vision_start_token_id": IMAGE - 1},
    "qwen3_vl_text": {"rope_parameters": _MULTIMODAL_ROPE},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [1]},
    "llava": {"image_token_index": IMAGE, "image_seq_length": 4},
    "clip_vision_model": {"image_size": 28, "patch_size": 14},
    "roc_bert": {"pronunciation_vocab_size": 8, "shape_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attn_layer_period": 1,
        "attn_layer_offset": 0,
        "num_hidden_layers": 5,
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _tiny_settings(config):
    accepted = inspect.signature(type(config).__init__).parameters
    settings = {name: size for name, size in _SIZE_OF.items() if name in accepted}
    if "qk_rope_head_dim" in settings:  # latent attention
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name), transformers.PreTrainedConfig):
            settings[name] = type(part)(**_tiny_settings(part))
    options = {"is_decoder": True, "output_router_logits": True, "initializer_range": 0.1}
    settings |= {name: value for name, value in options.items() if name in accepted}
    return copy.deepcopy(settings | _SPECIAL.get(config.model_type, {}))


def tiny_model(family, kind=transformers.AutoModelForCausalLM):
    """No vector of weights is left at 0 or 1, where a wrong norm or a lost bias would not show."""
    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**_tiny_settings(config_class()))
    with torch.device("meta"):
        size = kind.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model
