seed_everything: 0
ckpt_path: last
model:
  name: distilbert/distilgpt2
trainer:
  strategy:
    class_path: lightning_diloco.DiLoCoStrategy
    init_args:
      exchange:
        class_path: lightning_diloco.StoreExchange
        init_args:
          url: runs/lora/store  # or s3://bucket/lora/store
  callbacks:
    - class_path: lightning_diloco.DiLoCoCheckpoint
      init_args:
        dirpath: runs/lora/checkpoints
  logger: false
  max_steps: 120
  val_check_interval: 60
