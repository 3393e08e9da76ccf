"""Real text that needs no download: the top-level source files of Python's standard library, read as bytes."""

import sysconfig
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY = 128


def split_files() -> tuple[list[Path], list[Path]]:
    """The files to train on, and every tenth to hold out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [file for index, file in enumerate(files) if index % 10], files[::10]


def read_windows(files: Sequence[Path], context: int) -> Tensor:
    """Rows of `context` + 1 tokens, so that every input has its next token."""
    text = bytearray(b"".join(file.read_bytes() for file in files))
    return torch.frombuffer(text, dtype=torch.uint8).clamp(max=VOCABULARY - 1).long().unfold(0, context + 1, context)


class TextData(L.LightningDataModule):
    """Batches of (tokens, next tokens). Every tenth file is held out for validation.

    Args:
        batch_size: Windows in one rank's batch.
        context: Tokens in a window.
        validation_windows: How many windows to score, spread evenly over the held-out files.
    """

    def __init__(self, batch_size: int = 8, context: int = 64, validation_windows: int = 512) -> None:
        super().__init__()
        self.batch_size, self.context, self.validation_windows = batch_size, context, validation_windows

    def setup(self, stage: str) -> None:
        training, held_out = (read_windows(files, self.context) for files in split_files())
        held_out = held_out[:: max(1, len(held_out) // self.validation_windows)][: self.validation_windows]
        self.training_set = TensorDataset(training[:, :-1], training[:, 1:])
        self.validation_set = TensorDataset(held_out[:, :-1], held_out[:, 1:])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training_set, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation_set, batch_size=32)
