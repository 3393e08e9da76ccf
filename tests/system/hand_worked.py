"""A user's script, for any launcher: one weight, a constant gradient on each rank, and two rounds of two steps."""

import argparse
import json
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_diloco


class OneWeight(L.LightningModule):
    def __init__(self, gradients, folder):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.0))
        self.gradients, self.folder, self.seen = gradients, folder, []

    def setup(self, stage):
        self.weight.data += self.global_rank  # only the first replica's start may count

    def training_step(self, batch, batch_idx):
        self.seen.append(self.weight.item())
        return self.weight * self.gradients[self.global_rank]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def teardown(self, stage):
        report = {
            "weights": [*self.seen, self.weight.item()],
            "replica": self.trainer.strategy.replica,
            "environment": type(self.trainer.strategy.cluster_environment).__name__,
            "package": lightning_diloco.__file__,
        }
        (self.folder / f"rank{self.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gradients", type=float, nargs="+", default=[1, 3])
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--start-method", default="popen")
    options = parser.parse_args()

    model = OneWeight(options.gradients, options.folder)
    strategy = lightning_diloco.DiLoCoStrategy(sync_every=2, momentum_warmup_steps=0, start_method=options.start_method)
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=len(options.gradients) // options.nodes,
        num_nodes=options.nodes,
        max_steps=4,
        default_root_dir=options.folder,
    )
    trainer.fit(model, DataLoader(torch.zeros(64)))
    if trainer.is_global_zero:
        (options.folder / "after_fit.json").write_text(json.dumps(model.weight.item()))
