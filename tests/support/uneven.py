"""A model with its own code and no plans, whose layers differ as those of a pruned one (DeciLM) do."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny

CODE = """import torch
import torch.nn.functional as F
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

class UnevenConfig(PretrainedConfig):
    model_type = "uneven"

def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)

def rotate(x):
    size = x.shape[-1]
    angle = torch.arange(x.shape[-2])[:, None] * 500.0 ** (-torch.arange(0, size, 2) / size)
    (a, b), cos, sin = x.chunk(2, -1), angle.cos().to(x), angle.sin().to(x)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

class Attention(nn.Module):
    def __init__(self, config, key_heads):
        super().__init__()
        self.hidden_size, self.num_heads = config.hidden_size, config.num_attention_heads
        self.num_key_value_heads, self.head_dim = key_heads, self.hidden_size // self.num_heads
        self.q_proj = linear(self.hidden_size, self.hidden_size)
        self.k_proj = linear(self.hidden_size, key_heads * self.head_dim)
        self.v_proj = linear(self.hidden_size, key_heads * self.head_dim)
        self.o_proj = linear(self.hidden_size, self.hidden_size)
    def forward(self, hidden_states):
        rows, tokens, _ = hidden_states.shape
        q = self.q_proj(hidden_states).view(rows, tokens, self.num_heads, self.head_dim).transpose(1, 2)
        k = self.k_proj(hidden_states).view(rows, tokens, self.num_key_value_heads, self.head_dim).transpose(1, 2)
        v = self.v_proj(hidden_states).view(rows, tokens, self.num_key_value_heads, self.head_dim).transpose(1, 2)
        y = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        return self.o_proj(y.transpose(1, 2).reshape(rows, tokens, self.hidden_size)), None

class MLP(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate_proj, self.down_proj, self.up_proj = linear(width, inner), linear(inner, width), linear(width, inner)
    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))

class Layer(nn.Module):
    def __init__(self, config, key_heads, inner):
        super().__init__()
        self.has_attention = bool(key_heads)
        if key_heads:
            self.input_layernorm, self.self_attn = nn.LayerNorm(config.hidden_size), Attention(config, key_heads)
        self.post_attention_layernorm, self.mlp = nn.LayerNorm(config.hidden_size), MLP(config.hidden_size, inner)
    def forward(self, hidden_states):
        if self.has_attention:
            hidden_states = hidden_states + self.self_attn(hidden_states=self.input_layernorm(hidden_states))[0]
        return (hidden_states + self.mlp(self.post_attention_layernorm(hidden_states)),)

class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, *block) for block in config.block_configs)
        self.norm = nn.LayerNorm(config.hidden_size)
    def forward(self, input_ids):
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x)[0]
        return self.norm(x)

class UnevenForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = UnevenConfig
    base_model_prefix = "model"
    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = Decoder(config), linear(config.hidden_size, config.vocab_size)
        self.post_init()
    def get_input_embeddings(self):
        return self.model.embed_tokens
    def forward(self, input_ids, **kwargs):
        return CausalLMOutputWithPast(logits=self.lm_head(self.model(input_ids)))
"""
# For each layer: its key heads, or 0 for no attention, and the width of its MLP.
TINY = {"vocab_size": tiny.VOCABULARY, "hidden_size": 48, "num_attention_heads": 8}
TINY |= {"block_configs": [[2, 56], [4, 20], [0, 72], [8, 36]]}


def describe(folder, sizes=TINY, code=CODE):
    """Write the model's code and config into a new folder, without weights."""
    folder.mkdir()
    (folder / "modeling_uneven.py").write_text(code)
    names = {"AutoConfig": "modeling_uneven.UnevenConfig", "AutoModelForCausalLM": "modeling_uneven.UnevenForCausalLM"}
    config = {"model_type": "uneven", "auto_map": names, "num_hidden_layers": len(sizes["block_configs"]), **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save(folder, code=CODE):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(describe(folder, code=code), trust_remote_code=True)
    model = AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.12)
    model.save_pretrained(folder)
    return folder


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=True)
