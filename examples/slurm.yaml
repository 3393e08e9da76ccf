# For examples/slurm.sbatch, which fills in the nodes, the devices, the checkpoint folder and the logger's version.
seed_everything: 0
ckpt_path: last
trainer:
  strategy:
    class_path: lightning_diloco.DiLoCoStrategy
    init_args:
      sync_every: 30
  callbacks:
    - class_path: lightning_diloco.DiLoCoCheckpoint
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: runs/slurm
  max_steps: 1800
  val_check_interval: 300
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
  enable_progress_bar: false
