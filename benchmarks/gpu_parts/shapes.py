"""The shapes of the made-up models, and a tokenizer that fills their vocabulary."""

import itertools
import string
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from tests.support.tiny import CHATML

_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_SPACE = "Ġ"  # as a byte-level tokenizer spells it


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    layers: int
    is_tied: bool
    heads: int = 32
    key_value_heads: int = 8
    vocabulary: int = 128_256
    longest: int = 4096  # tokens in a sample

    def config(self) -> LlamaConfig:
        return LlamaConfig(
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_hidden_layers=self.layers,
            tie_word_embeddings=self.is_tied,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_value_heads,
            vocab_size=self.vocabulary,
            max_position_embeddings=2 * self.longest,
            bos_token_id=_CONTROLS.index("<|im_start|>"),
            eos_token_id=_CONTROLS.index("<|im_end|>"),
            dtype="bfloat16",
        )

    def words(self) -> list[str]:
        """Return a word for each token that is neither a byte nor a control token: a, b, ..., aa, ab, ..."""
        spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
        words = map("".join, itertools.chain.from_iterable(spellings))
        return list(itertools.islice(words, self.vocabulary - len(_CONTROLS) - len(_BYTES)))

    def tokenizer(self) -> PreTrainedTokenizerFast:
        """Return a byte-level BPE tokenizer, in which each word with a space before it is one token."""
        spaced = [_SPACE + word for word in self.words()]
        vocabulary = {token: number for number, token in enumerate([*_CONTROLS, *_BYTES, *spaced])}
        core = Tokenizer(models.BPE(vocabulary, [(token[:-1], token[-1]) for token in spaced]))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens(_CONTROLS)
        return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML)


SHAPES = {
    "llama-3-8b": Shape(4096, 14336, 32, is_tied=False),
    "llama-3.2-1b": Shape(2048, 8192, 16, is_tied=True),
    "tiny": Shape(64, 96, 2, is_tied=True, heads=4, key_value_heads=2, vocabulary=512, longest=96),
}
