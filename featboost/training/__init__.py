"""End-to-end training, augmentation and distillation."""

import os

# TensorFlow reads this on import. By default it uses oneDNN only on recent Intel CPUs.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
