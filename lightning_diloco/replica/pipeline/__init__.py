"""Pipeline parallelism: the model is cut into stages, and each rank runs one stage."""
