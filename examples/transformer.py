"""A small language model. It is an ordinary LightningModule: nothing in it knows about DiLoCo."""

import math

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.text import Perplexity

from examples.text import VOCABULARY


class Embedding(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions[: tokens.size(1)]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(hidden))))


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.output(self.norm(hidden))


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Transformer(L.LightningModule):
    """Pre-norm blocks between an embedding and a head that share their weight.

    Args:
        width: Size of the hidden state.
        depth: Number of blocks.
        heads: Attention heads in a block.
        context: The most tokens in an input.
        lr: Peak learning rate. It falls along a cosine to 5% at the end of training.
        warmup_steps: Steps until the peak.
    """

    def __init__(
        self,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        context: int = 64,
        lr: float = 3e-3,
        warmup_steps: int = 100,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embedding = Embedding(width, context)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = Head(width)
        self.head.output.weight = self.embedding.tokens.weight
        self.perplexity = Perplexity()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens)))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = next_token_loss(self(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        logits = self(batch[0]).float()
        self.perplexity.update(logits, batch[1])
        self.log("val_loss", next_token_loss(logits, batch[1]), sync_dist=True)
        self.log("perplexity", self.perplexity, prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        warmup, total = self.hparams["warmup_steps"], self.trainer.estimated_stepping_batches

        def factor(step: int) -> float:
            if step < warmup:
                return (step + 1) / warmup
            return 0.05 + 0.95 * (1 + math.cos(math.pi * (step - warmup) / max(1, total - warmup))) / 2

        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["lr"], betas=(0.9, 0.95))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
