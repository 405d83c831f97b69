"""Which of a model folder's files are the model. No I/O, so the hub's listings use it too."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from snapserve.errors import InputError
from snapserve.units import some_of

INDEX_SUFFIX = ".safetensors.index.json"
_STEMS = ("model", "consolidated", "adapter_model", "diffusion_pytorch_model")
_OTHER_FORMATS = {".gguf": "GGUF", ".bin": "a pickled PyTorch checkpoint", ".pt": "a pickled PyTorch checkpoint"}
_OTHER_FORMATS |= {".pth": "a pickled PyTorch checkpoint", ".onnx": "ONNX", ".h5": "Keras", ".msgpack": "Flax"}
_NOT_THE_MODEL = (
    *(f"*{suffix}" for suffix in _OTHER_FORMATS),
    *("*.safetensors", "*.index.json", "*.ot", "*.tflite", "*.ckpt", "*.onnx_data", "*.mlmodel", "*.pkl", "*.distcp"),
    *("*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.mp4", "*.pdf", "*.zip", "*.tar", "*.gz", "*.pyc"),
    *("*.log", "*.lock", "*.tmp", "*.incomplete", "*~", "*:zone.identifier", "*.tfevents.*", "*_results.json"),
    *(".*", "thumbs.db", "desktop.ini", "trainer_state.json", "readme.md", "snapserve-image"),
)


def other_format(name: str) -> str | None:
    return next((kind for suffix, kind in _OTHER_FORMATS.items() if name.lower().endswith(suffix)), None)


def choose_weights(names: Collection[str], where: object) -> tuple[str, list[str]]:
    """The layout's name, and either its index or its weight files."""
    top = sorted(name for name in names if "/" not in name and not name.startswith("."))
    for stem in _STEMS:
        for name in (stem + INDEX_SUFFIX, f"{stem}.safetensors"):
            if name in top:
                return stem, [name]
    if found := [name for name in top if name.endswith(INDEX_SUFFIX)][:1]:
        return "model", found
    if found := [name for name in top if name.endswith(".safetensors") and not name.startswith("optimizer")]:
        return "model", found
    if others := [name for name in top if other_format(name) and name != "training_args.bin"]:
        raise unsupported(f"{where} holds {some_of(others)}, which", others[0])
    raise InputError(f"{where} holds no weights: it has no .safetensors file. Give the folder that has them.")


def unsupported(subject: str, name: str) -> InputError:
    kind = other_format(name) or "not a .safetensors file"
    return InputError(f"{subject} is {kind}. snapserve reads safetensors; save the model in that format.")


def is_side_file(name: str) -> bool:
    """Is this a config, a tokenizer, model code or the like? Whatever is not known to be something else is."""
    folder, _, leaf = name.rpartition("/")
    if not folder:
        return not any(fnmatchcase(leaf.lower(), pattern) for pattern in _NOT_THE_MODEL)
    # Chat templates, and the numbered modules of sentence-transformers, whose small weights are read as files.
    wanted = folder == "additional_chat_templates" or (fnmatchcase(folder, "[0-9]*_*") and "/" not in folder)
    return wanted and not leaf.startswith(".")
