"""Fine-tune a Hugging Face model with a LoRA adapter. At each site, run `python lora.py fit --config lora.yaml`."""

import sysconfig
from pathlib import Path

import lightning as L
import peft
import torch
from lightning.pytorch.cli import LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer


class LoraTuner(L.LightningModule):
    """Learns to predict the next token of some text files.

    Args:
        name: The base model, on the hub or in a folder.
        rank: The adapter's rank.
        lr: AdamW's learning rate.
        texts: A folder of text files. By default the top level of Python's standard library.
        batch_size: Windows of 64 tokens in one rank's batch.
    """

    def __init__(
        self, name: str, rank: int = 8, lr: float = 1e-3, texts: Path | None = None, batch_size: int = 2
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules="all-linear")
        self.model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), config).train()

    def setup(self, stage: str) -> None:
        folder = Path(self.hparams["texts"] or sysconfig.get_path("stdlib"))
        files = sorted(path for path in folder.iterdir() if path.is_file())
        texts = [" ".join(file.read_text(errors="replace")[:10_000].split()) for file in files]
        tokens = AutoTokenizer.from_pretrained(self.hparams["name"])(texts, verbose=False).input_ids
        windows = torch.tensor([token for text in tokens for token in text]).unfold(0, 64, 64)
        is_held_out = torch.arange(len(windows)) % 200 == 0
        self.training_set, self.validation_set = windows[~is_held_out], windows[is_held_out]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training_set, self.hparams["batch_size"], shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation_set, self.hparams["batch_size"])

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self.model(tokens, labels=tokens).loss, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.hparams["lr"])


if __name__ == "__main__":
    # A site that starts again finds the config of its first start in the log folder.
    cli = LightningCLI(LoraTuner, save_config_kwargs={"overwrite": True})
