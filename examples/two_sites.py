"""Two separate jobs train one model through a folder: `python -m examples.two_sites`.

With `--replica` it runs one site only. Start it so at each real site, with the same `--url s3://bucket/run`.
"""

import argparse
import os
import subprocess
import sys

import lightning as L
from lightning.pytorch.loggers import CSVLogger

from examples.text import TextData
from examples.transformer import Transformer
from lightning_diloco import DiLoCoCheckpoint, DiLoCoStrategy, StoreExchange


class PrintPerplexity(L.Callback):
    def on_validation_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        perplexity = trainer.callback_metrics["perplexity"]
        print(
            f"site {trainer.strategy.replica}, step {trainer.global_step:>4}: perplexity {perplexity:.4f}", flush=True
        )


def train(url: str, replica: int, steps: int, grace_seconds: float) -> None:
    L.seed_everything(0)
    exchange = StoreExchange(f"{url}/store", replica=replica, replicas=2, grace_seconds=grace_seconds)
    trainer = L.Trainer(
        strategy=DiLoCoStrategy(sync_every=30, exchange=exchange),
        accelerator="cpu",
        devices=1,
        max_steps=steps,
        val_check_interval=min(steps, 150),
        num_sanity_val_steps=0,
        gradient_clip_val=1.0,
        callbacks=[DiLoCoCheckpoint(dirpath=f"{url}/checkpoints"), PrintPerplexity()],
        logger=CSVLogger("runs/two_sites", name=f"site-{replica}"),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Transformer(), TextData(), ckpt_path="last")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="runs/two_sites")
    parser.add_argument("--replica", type=int, choices=[0, 1])
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--grace-seconds", type=float, default=60.0, help="how long a site waits for the other")
    options = parser.parse_args()
    if options.replica is not None:
        train(options.url, options.replica, options.steps, options.grace_seconds)
        return
    command = [sys.executable, "-m", "examples.two_sites", *sys.argv[1:]]
    # One thread each, because the two share this machine's cores.
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    sites = [subprocess.Popen([*command, f"--replica={replica}"], env=environment) for replica in (0, 1)]
    sys.exit(any([site.wait() for site in sites]))


if __name__ == "__main__":
    main()
