"""Describes the Hugging Face models inside a module, so that `export` can write a folder for `from_pretrained`."""

import json
from contextlib import suppress
from importlib import import_module
from typing import Any

from torch import nn

ADAPTER_CONFIG, MODEL_CONFIG = "adapter_config.json", "config.json"
# The prefix of every name in an adapter's file.
_IN_ADAPTER = "base_model.model."


def describe_pretrained(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Describe each outermost Hugging Face model in a module, by the prefix of its tensors' names.

    "files" has the text of its configs. For an adapter, "names" has the model's name for each name in its file.
    """
    found: dict[str, dict[str, Any]] = {}
    for path, model in module.named_modules():
        prefix = f"{path}." if path else ""
        if hasattr(type(model), "save_pretrained") and not prefix.startswith(tuple(found)):
            # These libraries change often, and a checkpoint must never fail for the sake of a later export.
            with suppress(Exception):
                found[prefix] = _describe_adapter(model) if getattr(model, "peft_config", None) else _describe(model)
    return found


def _describe(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    files = {MODEL_CONFIG: json.dumps(config, indent=2)}
    if generation := getattr(model, "generation_config", None):
        files["generation_config.json"] = generation.to_json_string()
    return {"files": files}


def _describe_adapter(model: Any) -> dict[str, Any]:
    peft = import_module("peft")
    is_wrapped = isinstance(model, peft.PeftModel)
    (adapter,) = model.active_adapters if is_wrapped else model.active_adapters()
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    names = {id(tensor): name for name, tensor in tensors.items()}
    # By default peft would ask the hub whether the embeddings were resized.
    saved = peft.get_peft_model_state_dict(model, dict(tensors), adapter, save_embedding_layers=False)
    in_file = {key: names[id(tensor)] for key, tensor in saved.items()}
    # peft leaves out parameters of the base model that the script has unfrozen, but loads them if they are there.
    included = set(map(id, saved.values()))
    in_file |= {name: name for name, tensor in tensors.items() if tensor.requires_grad and id(tensor) not in included}
    config = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    return {
        "files": {ADAPTER_CONFIG: json.dumps(config, indent=2, default=sorted)},
        "names": {key if is_wrapped else _IN_ADAPTER + key: name for key, name in in_file.items()},
    }
