"""`OuterLoop` under Fabric, with Muon as the inner optimizer: `python -m examples.fabric_muon`. Needs torch 2.9."""

import argparse

import lightning as L
import torch

from examples.text import TextData
from examples.transformer import Transformer, next_token_loss
from lightning_diloco import OuterLoop


def train(steps: int) -> list[float]:
    """Returns the validation loss of the global weights after each round."""
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    fabric.seed_everything(0)
    data = TextData()
    data.setup("fit")
    batches = fabric.setup_dataloaders(data.train_dataloader())
    held_out = fabric.to_device(data.validation_set[::4])

    # Not `fabric.setup`, whose DDP wrapper would average the gradients over all replicas at every step.
    model = fabric.to_device(Transformer())
    matrices = {name: parameter for name, parameter in model.blocks.named_parameters("blocks") if parameter.dim() == 2}
    others = [parameter for name, parameter in model.named_parameters() if name not in matrices]
    optimizers = [torch.optim.Muon(matrices.values(), lr=0.02), torch.optim.AdamW(others, lr=3e-3)]
    outer = OuterLoop(model, optimizers, sync_every=30)

    def validate() -> None:
        with torch.no_grad(), outer.global_weights():
            losses.append(next_token_loss(model(held_out[0]), held_out[1]).item())
        fabric.print(f"step {outer.steps:>4}: validation loss {losses[-1]:.3f}")

    losses: list[float] = []
    while outer.steps < steps:
        for _, (tokens, targets) in zip(range(steps - outer.steps), batches, strict=False):
            model.zero_grad()
            next_token_loss(model(tokens), targets).backward()
            for optimizer in optimizers:
                optimizer.step()
            if outer.step():
                validate()
    outer.finish()
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    train(**vars(parser.parse_args()))
