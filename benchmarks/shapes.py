"""The configurations of the models that the benchmarks build with random weights."""

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
QWEN3_30B = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}
