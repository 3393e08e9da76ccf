"""Builds the files of a folder that `from_pretrained` loads, for a Hugging Face model or a peft adapter."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_diloco.checkpoint.catalog import KEY
from lightning_diloco.checkpoint.pretrained import ADAPTER_CONFIG, MODEL_CONFIG
from lightning_diloco.names import NameMatcher, listed

_CONFIGS = (ADAPTER_CONFIG, MODEL_CONFIG, "generation_config.json")


class PretrainedFolder(NamedTuple):
    configs: dict[str, str]
    weights_name: str
    weights: dict[str, Any]


def pretrained_folder(
    weights: Mapping[str, Any], checkpoint: Mapping[str, Any], prefix: str, url: str
) -> PretrainedFolder:
    """Select the files of the model at `prefix`, or of the only one. `checkpoint` is the one that describes it."""
    prefix, model = _choose(checkpoint.get(KEY, {}).get("pretrained", {}), prefix, url)
    # A checkpoint may come from anywhere, so it doesn't get to name the files.
    configs = {name: str(model["files"][name]) for name in _CONFIGS if name in model["files"]}
    matcher = NameMatcher(weights)
    if ADAPTER_CONFIG in configs:
        if missing := [prefix + name for name in model["names"].values() if prefix + name not in matcher]:
            raise ValueError(f"{url} lacks {listed(missing)}, which belong to the adapter. Export another checkpoint.")
        selected = {key: weights[matcher(prefix + name)] for key, name in model["names"].items()}
        return PretrainedFolder(configs, "adapter_model.safetensors", selected)
    selected = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    floats = [value for value in selected.values() if isinstance(value, Tensor) and value.is_floating_point()]
    if not floats:
        raise ValueError(f"{url} holds no weights under {prefix!r}. Export another checkpoint.")
    # The config still names the type that the model was loaded in, to which `from_pretrained` would round it.
    config = json.loads(configs[MODEL_CONFIG])
    dtype = str(max(floats, key=Tensor.numel).dtype).removeprefix("torch.")
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype
    return PretrainedFolder(configs | {MODEL_CONFIG: json.dumps(config, indent=2)}, "model.safetensors", selected)


def _choose(models: Mapping[str, Any], prefix: str, url: str) -> tuple[str, Any]:
    if not models:
        raise ValueError(
            f"{url} describes no Hugging Face model, so there is no config to write. To put its weights beside a "
            "config that you have, export to FOLDER/model.safetensors with --strip-prefix."
        )
    chosen = [(path, model) for path, model in models.items() if path.startswith(prefix)]
    if len(chosen) != 1:
        raise ValueError(f"{url} holds Hugging Face models at {listed(models)}. Name one with --strip-prefix.")
    return chosen[0]
