"""Write a checkpoint shaped like Llama-3.1-8B, of random bf16 weights: 16.06 GB at 32 layers. Needs a GPU.

usage: python -m benchmarks.model FOLDER [LAYERS]
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

HIDDEN, INNER, KV, VOCABULARY = 4096, 14336, 1024, 128256
LAYER = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
}


def write_weights(folder: Path, layers: int) -> None:
    ends = {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    groups = [range(first, min(first + 8, layers)) for first in range(0, layers, 8)]
    shards = [ends, *({f"model.layers.{n}.{name}": LAYER[name] for n in group for name in LAYER} for group in groups)]

    def write(number: int) -> dict[str, str]:
        file, random = f"model-{number + 1:05}-of-{len(shards):05}.safetensors", torch.Generator("cuda")
        random.manual_seed(number)
        tensors = {}
        for name, shape in shards[number].items():
            noise = torch.randn(shape, device="cuda", dtype=torch.bfloat16, generator=random)
            tensors[f"{name}.weight"] = (0.02 * noise + (len(shape) == 1)).cpu()
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor() as pool:
        weight_map = {name: file for part in pool.map(write, range(len(shards))) for name, file in part.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_model(folder: Path, layers: int = 32) -> None:
    folder.mkdir(parents=True)
    write_weights(folder, layers)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


if __name__ == "__main__":
    write_model(Path(sys.argv[1]), *map(int, sys.argv[2:]))
