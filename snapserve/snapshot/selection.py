"""Which of a model folder's files are the model. No I/O, so the hub's listings use it too."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from snapserve.errors import InputError
from snapserve.units import some_of

INDEX_SUFFIX = ".safetensors.index.json"
ADAPTER = "adapter_model"
_PICKLES = (".bin", ".pt", ".pth")
_OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".ggml": "GGML",
    ".onnx": "ONNX",
    ".h5": "Keras",
    ".msgpack": "Flax",
    ".nemo": "NeMo",
}
_OTHER_FORMATS |= {
    ".distcp": "a distributed PyTorch checkpoint",
    ".engine": "a TensorRT engine",
    ".npz": "MLX or NumPy",
}
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".zst")
_OF_A_TRAINER = ("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*", "random_states*", "*_optim_*")
# The first that matches any file decides. An adapter beside a whole model is not that model.
_CHOICES = (
    *(f"{stem}{suffix}" for stem in ("model", "consolidated") for suffix in (INDEX_SUFFIX, ".safetensors")),
    *(f"diffusion_pytorch_model{suffix}" for suffix in (INDEX_SUFFIX, ".safetensors")),
    *("*.safetensors.index*.json", "*.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin"),
    *("*.bin.index*.json", "*.bin", "*.pt"),
)
_NOT_THE_MODEL = (
    *(f"*{suffix}" for suffix in (*_OTHER_FORMATS, *_PICKLES, *_ARCHIVES)),
    *("*.safetensors", "*.safetensors.*", "*.index.json", "*.index.*.json", "*.ot", "*.tflite", "*.ckpt", "*.pkl"),
    *("*.onnx_data", "*.mlmodel", "*.parquet", "*.arrow", "*.jsonl", "*.tfevents.*", "*_results.json"),
    *("*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.mp4", "*.pdf", "*.pyc", "*.log", "nohup.out"),
    *("*.lock", "*.tmp", "*.incomplete", "*.part", "*.crdownload", "*.aria2", "*.bak", "*~", "*:zone.identifier"),
    *(".*", "thumbs.db", "desktop.ini", "trainer_state.json", "zero_to_fp32.py", "latest", "readme.md"),
    "snapserve-image",
)


def is_index(name: str) -> bool:
    return name.endswith(".json")


def is_pickle(name: str) -> bool:
    return name.endswith(_PICKLES)


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors") or is_pickle(name) or fnmatchcase(name, "*.index*.json")


def layout_of(name: str) -> str:
    """The stem under which these weights are exported."""
    return next(
        (stem for stem in ("consolidated", ADAPTER, "diffusion_pytorch_model") if name.startswith(stem)), "model"
    )


def choose_weights(names: Collection[str], where: object) -> list[str]:
    """Either an index, or the weight files."""
    top = sorted(name for name in names if "/" not in name and not name.startswith("."))
    top = [name for name in top if not any(fnmatchcase(name, pattern) for pattern in _OF_A_TRAINER)]
    for is_adapter in (False, True):
        for pattern in _CHOICES:
            if found := [n for n in top if fnmatchcase(n, pattern) and n.startswith(ADAPTER) == is_adapter]:
                if is_index(found[0]) and len(found) > 1:
                    raise InputError(f"{where} has several indexes, {some_of(found)}. Give the one that counts.")
                return found
    if others := [name for name in top if name.lower().endswith((*_OTHER_FORMATS, *_ARCHIVES))]:
        raise unsupported(f"{where} holds {some_of(others)}, which", others[0])
    below = sorted({name.partition("/")[0] for name in names if "/" in name and is_weights(name)} - {"__MACOSX"})
    advice = f"Give one of the folders in it: {some_of(below)}." if below else "Give the folder that has them."
    raise InputError(f"{where} holds no weights: it has no .safetensors or .bin file. {advice}")


def unsupported(subject: str, name: str) -> InputError:
    if name.lower().endswith(_ARCHIVES):
        return InputError(f"{subject} is an archive. Unpack it, and give its folder.")
    kind = next(
        (kind for suffix, kind in _OTHER_FORMATS.items() if name.lower().endswith(suffix)), "of no known format"
    )
    return InputError(f"{subject} is {kind}. snapserve reads safetensors and PyTorch files; save the model as one.")


def is_side_file(name: str) -> bool:
    """Is this a config, a tokenizer, model code or the like? Whatever is not known to be something else is."""
    folder, _, leaf = name.rpartition("/")
    if not name.isprintable():
        return False
    if not folder:
        return not any(fnmatchcase(leaf.lower(), pattern) for pattern in _NOT_THE_MODEL)
    # Chat templates, and the numbered modules of sentence-transformers, whose small weights are read as files.
    wanted = folder == "additional_chat_templates" or (fnmatchcase(folder, "[0-9]*_*") and "/" not in folder)
    return wanted and not leaf.startswith(".")
