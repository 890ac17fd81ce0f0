"""A tiny model with its own code in the style of transformers 4, with one switch for each quirk."""

import json
import types

import torch
from safetensors.torch import save_file

from tests.support import tiny

_CONFIG = """from transformers import PretrainedConfig

class OldConfig(PretrainedConfig):
    {model_type}
    def __init__(self, vocab_size=331, hidden_size=40, num_hidden_layers=2, num_attention_heads=2, layer_types=None,
                 rope_theta=500.0, rope_scaling=None, tie_word_embeddings=False, **kwargs):
        self.vocab_size, self.hidden_size, self.rope_theta = vocab_size, hidden_size, rope_theta
        self.num_hidden_layers, self.num_attention_heads = num_hidden_layers, num_attention_heads
        {config_init}
        super().__init__(tie_word_embeddings=tie_word_embeddings, **kwargs)
"""

_MODEL = """import torch
import torch.nn.functional as F
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from .configuration_old import OldConfig
{imports}

def frequencies(dim, base=500.0):
    return 1.0 / base ** (torch.arange(0, dim, 2).float() / dim)

class OldRotaryEmbedding(nn.Module):
    def __init__(self, dim, config):
        super().__init__()
        self.dim = dim
        {rotary_init}
    def angles(self, length):
        {angles}
    def forward(self, x):
        angle = self.angles(x.shape[-2])
        (a, b), cos, sin = x.chunk(2, -1), angle.cos().to(x), angle.sin().to(x)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

class OldMLP(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.zeros(56, d)), nn.Parameter(torch.zeros(d, 56))
        {mlp_init}
    def forward(self, x):
        return F.linear(act(F.linear(x, self.up)), self.down)

class OldBlock(nn.Module):
    def __init__(self, config, number):
        super().__init__()
        d, self.heads = config.hidden_size, config.num_attention_heads
        self.norm, self.qkv, self.out = nn.LayerNorm(d), nn.Linear(d, 3 * d, bias=False), nn.Linear(d, d)
        self.rotary, self.mlp, self.gain = OldRotaryEmbedding(d // self.heads, config), OldMLP(d), 0.5
        {block_init}
    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v, is_causal=True)
        x = x + self.gain * self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm(x))

class OldPreTrainedModel(PreTrainedModel):
    config_class = OldConfig
    base_model_prefix = "model"
    def _init_weights(self, module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            module.weight.data.normal_(0.0, 0.02)
        elif isinstance(module, OldMLP):
            module.up.data.normal_(0.0, 0.02)
            module.down.data.normal_(0.0, 0.02)

class OldModel(OldPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(OldBlock(config, n) for n in range(config.num_hidden_layers))
        {post_init}
    def forward(self, input_ids):
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = {call}
        return x

class OldForCausalLM(OldPreTrainedModel, GenerationMixin):
    {attributes}
    def __init__(self, config):
        super().__init__(config)
        self.model = OldModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        {model_init}
        {post_init}
    def get_input_embeddings(self):
        return self.model.embed_tokens
    def get_output_embeddings(self):
        return self.lm_head
    def forward(self, input_ids, **kwargs):
        hidden = self.model(input_ids)
        return CausalLMOutputWithPast(logits={logits})
"""
_ACT = "import torch\nact = torch.nn.functional.silu\n"
_OUTER = "return torch.arange(length).float()[:, None] * "
_PLAIN = dict.fromkeys(("config_init", "rotary_init", "mlp_init", "block_init", "attributes", "model_init"), "") | {
    "model_type": 'model_type = "old"',
    "imports": _ACT,
    "angles": _OUTER + "frequencies(self.dim)",
    "post_init": "self.post_init()",
    "call": "layer(x)",
    "logits": "self.lm_head(hidden)",
}
_BUFFER = 'self.register_buffer("inv_freq", {}, persistent=False)'
_HELD = {"angles": _OUTER + "self.inv_freq"}
_TIED = {"config": {"tie_word_embeddings": True}}
_SHARE = "self.lm_head.weight = self.model.embed_tokens.weight"
_NTK = "frequencies(self.dim, 500.0 * 4 ** (self.dim / (self.dim - 2)))"

# None of these changes the arithmetic, except as its `reference` says.
QUIRKS = {
    "transitive imports": {
        "imports": "from .helper_b import act",
        "files": {"helper_b.py": "from .helper_c import act\n", "helper_c.py": _ACT},
    },
    "from . import": {
        "imports": "from . import helper_d\nact = helper_d.act",
        "files": {"helper_d.py": "from . import helper_e as e\nact = e.act\n", "helper_e.py": _ACT},
    },
    "own layer types": {
        "config": {"layer_types": ["deltanet", "mamba"]},
        "config_init": "self.layer_types = layer_types; self.first_kind = layer_types and layer_types[0]",
        "block_init": 'assert config.layer_types[number] in ("deltanet", "mamba") and config.first_kind == "deltanet"',
    },
    "own attention": {
        "config": {"attn_implementation": "fused_mha"},
        "block_init": 'assert config._attn_implementation == "fused_mha"',
    },
    "ties as a list": {**_TIED, "attributes": '_tied_weights_keys = ["lm_head.weight"]'},
    "undeclared ties": _TIED,
    "ties by assignment": {"model_init": _SHARE, "is_tied": True},
    "own tie_weights": {"attributes": f"def tie_weights(self): {_SHARE}", "is_tied": True},
    "no post_init": {"post_init": ""},
    "rotary buffer": {**_HELD, "rotary_init": _BUFFER.format("frequencies(dim)")},
    "NTK buffer": {**_HELD, "rotary_init": _BUFFER.format(_NTK), "reference": {"angles": _OUTER + _NTK}},
    "growing cache": {
        "rotary_init": 'self.size = 20; self.register_buffer("cache", torch.outer(torch.arange(20.), '
        "frequencies(dim)), persistent=False)",
        "angles": "if length > self.size:\n            self.size = length\n"
        "            self.cache = torch.outer(torch.arange(length).float(), frequencies(self.dim))\n"
        "        return self.cache[:length]",
    },
    "plain tensor": {**_HELD, "rotary_init": "self.inv_freq = frequencies(dim)"},
    "buffer beside weights": {"mlp_init": 'self.register_buffer("unused", torch.ones(1), persistent=False)'},
    "to a device": {"block_init": 'self.qkv = self.qkv.to("cpu")'},
    "item": {"block_init": "self.gain = torch.full((2,), 0.5, device=self.qkv.weight.device).mean().item()"},
    "no model_type": {"model_type": ""},
    "rope_scaling of null": {
        "config_init": "self.rope_scaling = rope_scaling",
        "block_init": 'self.gain = 0.5 if config.rope_scaling is None else config.rope_scaling["factor"]',
    },
    "default rotary formula": {
        **_HELD,
        "imports": f"{_ACT}from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS",
        "rotary_init": _BUFFER.format('ROPE_INIT_FUNCTIONS["default"](config, None)[0]'),
    },
    "defaults of every config": {"block_init": "assert config.pad_token_id is None and not config.is_decoder"},
}


def save(folder, *quirks, **parts):
    """Write a model folder, and return the model that it should load as: its class without quirks, filled directly.

    `parts` replace pieces of the code of both.
    """
    config = {"model_type": "old", "architectures": ["OldForCausalLM"], "transformers_version": "4.44.0"}
    config |= {"torch_dtype": "float32", "vocab_size": tiny.VOCABULARY, "num_hidden_layers": 2, "eos_token_id": 2}
    config["auto_map"] = {"AutoConfig": "configuration_old.OldConfig"}
    config["auto_map"]["AutoModelForCausalLM"] = "modeling_old.OldForCausalLM"
    own = _PLAIN | parts
    reference = _PLAIN | parts
    files = {}
    is_tied = False
    for quirk in (QUIRKS[name] if isinstance(name, str) else name for name in quirks):
        config = config | quirk.get("config", {})
        files = files | quirk.get("files", {})
        reference |= quirk.get("reference", {})
        is_tied |= quirk.get("is_tied", False) or config.get("tie_word_embeddings", False)
        for key in quirk.keys() & _PLAIN:
            own[key] = f"{own[key]}; {quirk[key]}" if key.endswith("_init") and own[key] and quirk[key] else quirk[key]
    files |= {"configuration_old.py": _CONFIG.format(**own), "modeling_old.py": _MODEL.format(**own)}
    # Within one process, transformers would give two models with the same config module one model class.
    files["configuration_old.py"] += f"# {folder}\n"
    tiny.tokenizer().save_pretrained(folder)
    for name, text in (files | {"config.json": json.dumps(config)}).items():
        (folder / name).write_text(text)

    module = types.ModuleType(__name__)
    text = _CONFIG.format(**reference) + _MODEL.format(**reference)
    exec(text.replace("from .configuration_old import OldConfig", ""), vars(module))
    model = module.OldForCausalLM(module.OldConfig()).eval()
    generator = torch.Generator().manual_seed(0)
    if is_tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(0.15 * torch.randn(parameter.shape, generator=generator) + name.endswith("norm.weight"))
    save_file(dict(model.named_parameters()), folder / "model.safetensors", {"format": "pt"})
    return model
