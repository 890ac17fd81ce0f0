"""What the fork server imports once for all ranks."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import tests.support.live  # noqa: F401
