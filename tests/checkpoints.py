"""Small checkpoints, written by the safetensors library, and ways to damage their images."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from snapserve.snapshot.image import Image
from snapserve.snapshot.packs import ChunkIndex, list_packs

MIB = 1 << 20
VOCABULARY = 512


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def some_tensors(seed=0):
    """Four tensors of 2.5 MiB, and a small one."""
    tensors = {f"layers.{n}.weight": noise(640, 1024, seed=10 * seed + n) for n in range(4)}
    return tensors | {"norm.weight": noise(100, seed=10 * seed + 9)}


def write_checkpoint(folder, tensors, shards=1, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    weight_map = {name: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors" for n, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def llama_tensors(seed=0, layers=2, hidden=256, head="own"):
    """`head` is "own", "copy" of the embeddings, or None."""
    shapes = {"model.embed_tokens": (VOCABULARY, hidden), "model.norm": (hidden,)}
    for n in range(layers):
        layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
        layer |= {"mlp.gate_proj": (2 * hidden, hidden), "mlp.up_proj": (2 * hidden, hidden)}
        layer |= {"mlp.down_proj": (hidden, 2 * hidden), "input_layernorm": (hidden,)}
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
        shapes[f"model.layers.{n}.post_attention_layernorm"] = (hidden,)
    if head == "own":
        shapes["lm_head"] = (VOCABULARY, hidden)
    tensors = {
        f"{name}.weight": (0.08 * noise(*shape, seed=1000 * seed + n) + (len(shape) == 1)).bfloat16()
        for n, (name, shape) in enumerate(shapes.items())
    }
    if head == "copy":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    return tensors


def write_llama(folder, tensors=None, **config):
    """A servable model whose token N is the word "tN"."""
    tensors = tensors or llama_tensors()
    hidden = len(tensors["model.norm.weight"])
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": sum(name.endswith("input_layernorm.weight") for name in tensors),
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": hidden // 64,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    }
    write_checkpoint(folder, tensors, config=settings | config)
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def write_blip(folder):
    """A model that reads pictures too."""
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(write_llama(folder))
    tokenizer.chat_template = "{{ messages[0].content }}"
    text = hf.AutoConfig.from_pretrained(folder, vocab_size=VOCABULARY + 64)
    for path in folder.iterdir():
        path.unlink()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = sizes | {"image_size": 28, "patch_size": 14, "initializer_range": 0.2}
    config = hf.Blip2Config(vision_config=vision, qformer_config=sizes, text_config=text, num_query_tokens=4)
    config.image_token_index = VOCABULARY
    torch.manual_seed(0)
    hf.Blip2ForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    hf.Blip2Processor(hf.BlipImageProcessor(size={"height": 28, "width": 28}), tokenizer, 4).save_pretrained(folder)
    return folder


def write_adapter(folder, hidden=256, seed=1):
    """A LoRA adapter for `write_llama`'s model."""
    folder.mkdir()
    stem = "base_model.model.model.layers.0.self_attn.o_proj"
    tensors = {f"{stem}.lora_A.weight": noise(8, hidden, seed=seed), f"{stem}.lora_B.weight": noise(hidden, 8, seed=2)}
    save_file({name: 0.2 * tensor for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def pack_bytes(store):
    return sum(pack.stat().st_size for pack in list_packs(store))


def place_of(store, reference, name):
    """The pack and offset of the last chunk of the tensor, or file, whose name ends so."""
    with Image.named(store, reference) as image:
        part = next(iter(image.header.parts), None)
        blobs = [tensor.blob for tensor in part.tensors if tensor.name.endswith(name)] if part else []
        chunks = image.manifest.chunks(part if blobs else None)
        blob = blobs[0] if blobs else [file.path for file in image.header.files].index(name)
    index = ChunkIndex(list_packs(store))
    pack, offset = index.find(chunks.rows["name"][chunks.blob == blob][-1:])
    return index.packs[pack[0]], int(offset[0])


def flip_byte(store, reference, name):
    pack, offset = place_of(store, reference, name)
    with pack.open("r+b") as file:
        file.seek(offset + 5)
        byte = file.read(1)[0]
        file.seek(offset + 5)
        file.write(bytes([byte ^ 0x40]))


def same_tensors(found, expected):
    def raw(tensor):
        return tensor.dtype, tensor.shape, tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).tolist()

    def equal(a, b):
        return torch.equal(a.cpu(), b.cpu()) and a.dtype == b.dtype if a.numel() > 4096 else raw(a) == raw(b)

    return found.keys() == expected.keys() and all(equal(found[name], expected[name]) for name in expected)
