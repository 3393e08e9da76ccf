# For examples/sites.sbatch, which fills in the devices, the run's URL, the checkpoint folder and the logger's version.
seed_everything: 0
ckpt_path: last
trainer:
  strategy:
    class_path: lightning_diloco.DiLoCoStrategy
    init_args:
      exchange:
        class_path: lightning_diloco.StoreExchange
        init_args:
          url: runs/sites/store
  callbacks:
    - class_path: lightning_diloco.DiLoCoCheckpoint
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: runs/sites
  max_epochs: 1
  gradient_clip_val: 1.0
  enable_progress_bar: false
