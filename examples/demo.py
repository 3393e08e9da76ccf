"""Train a small transformer on two replicas that sync every 30 steps: `python -m examples.demo`."""

import argparse

import lightning as L

import lightning_diloco  # noqa: F401  (registers "diloco")
from examples.text import TextData
from examples.transformer import Transformer


class PrintPerplexity(L.Callback):
    """The progress bar shows only the latest value."""

    def on_validation_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        if not trainer.sanity_checking:
            model.print(f"step {trainer.global_step:>4}: perplexity {trainer.callback_metrics['perplexity']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1800)
    steps = parser.parse_args().steps

    L.seed_everything(0)
    trainer = L.Trainer(
        strategy="diloco",  # was "ddp"
        accelerator="cpu",
        devices=2,
        max_steps=steps,
        val_check_interval=max(30, steps // 6),
        gradient_clip_val=1.0,
        callbacks=[PrintPerplexity()],
        default_root_dir="runs/demo",
    )
    trainer.fit(Transformer(), TextData())


if __name__ == "__main__":
    main()
