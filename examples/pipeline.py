"""The demo's transformer on 2 replicas of 2 pipeline stages each: `python -m examples.pipeline`.

The first stage's embedding and the last stage's head are one parameter, as in the unsplit model.
"""

import argparse

import lightning as L
from torch import Tensor, nn

from examples.text import TextData
from examples.transformer import Transformer, next_token_loss
from lightning_diloco import DiLoCoStrategy, Pipeline


class PipelinedTransformer(Transformer):
    def configure_pipeline(self) -> list[nn.Module]:
        half = len(self.blocks) // 2
        return [nn.Sequential(self.embedding, *self.blocks[:half]), nn.Sequential(*self.blocks[half:], self.head)]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = self.trainer.strategy.pipeline_step(batch[0], batch[1], next_token_loss)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        logits = self.trainer.strategy.pipeline_step(batch[0])
        self.perplexity.update(logits.float(), batch[1])
        self.log("perplexity", self.perplexity, prog_bar=True)


def train(steps: int, replicas: int) -> float:
    """Returns the validation perplexity of the global weights."""
    L.seed_everything(0)
    trainer = L.Trainer(
        strategy=DiLoCoStrategy(pipeline=Pipeline(stages=2, microbatches=2)),
        accelerator="cpu",
        devices=2 * replicas,
        max_steps=steps,
        val_check_interval=steps,
        check_val_every_n_epoch=None,
        gradient_clip_val=1.0,
        default_root_dir="runs/pipeline",
    )
    trainer.fit(PipelinedTransformer(warmup_steps=min(100, steps // 3)), TextData())
    return trainer.callback_metrics["perplexity"].item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--replicas", type=int, default=2)
    train(**vars(parser.parse_args()))
