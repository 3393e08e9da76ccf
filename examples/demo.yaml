# python -m examples.cli fit --config examples/demo.yaml
seed_everything: 0
trainer:
  strategy:
    class_path: lightning_diloco.DiLoCoStrategy
    init_args:
      sync_every: 30
  accelerator: cpu
  devices: 2
  max_steps: 1800
  val_check_interval: 300
  gradient_clip_val: 1.0
  default_root_dir: runs/demo
data:
  batch_size: 8
