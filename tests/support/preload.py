"""The fork server imports this module, so that the slow imports happen once for all ranks."""

import gc
import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import tests.support.live  # noqa: F401

get_checkpoint_conversion_mapping("llama")  # builds a table, which takes half a second
gc.freeze()
