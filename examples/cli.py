"""The demo's model behind LightningCLI: `python -m examples.cli fit --config examples/demo.yaml`."""

from lightning.pytorch.cli import LightningCLI

import lightning_diloco  # noqa: F401  (registers "diloco"; a `class_path` works without it)
from examples.text import TextData
from examples.transformer import Transformer

if __name__ == "__main__":
    # A resumed run finds the config of its first start in the log folder.
    LightningCLI(Transformer, TextData, save_config_kwargs={"overwrite": True})
