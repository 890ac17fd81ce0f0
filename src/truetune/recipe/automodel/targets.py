"""The `_target_` import paths that truetune can translate, by kind. `~.` stands for `nemo_automodel.components.`."""

from truetune.recipe.automodel.translation import SectionReader

_AUTOMODEL_CONFIGS = (
    "deepseek_v4.config.DeepseekV4Config",
    "deepseek_v32.config.DeepseekV32Config",
    "kimi_linear.config.KimiLinear48BConfig",
    "mimo_v2_flash.config.MiMoV2FlashConfig",
)
TARGETS: dict[str, tuple[str, ...]] = {
    "pretrained": ("nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained",),
    "from_config": ("nemo_automodel.NeMoAutoModelForCausalLM.from_config",),
    "config": (
        "transformers.AutoConfig.from_pretrained",
        *(f"~.models.{c}.from_pretrained" for c in _AUTOMODEL_CONFIGS),
    ),
    "backend": ("~.models.common.BackendConfig", "~.models.common.utils.BackendConfig"),
    "tokenizer": (
        "transformers.AutoTokenizer.from_pretrained",
        "nemo_automodel.NeMoAutoTokenizer.from_pretrained",
        "nemo_automodel._transformers.auto_tokenizer.NeMoAutoTokenizer.from_pretrained",
    ),
    "lora": ("~._peft.lora.PeftConfig",),
    "squad": ("~.datasets.llm.squad.make_squad_dataset",),
    "hellaswag": ("~.datasets.llm.hellaswag.HellaSwag",),
    "columns": ("~.datasets.llm.column_mapped_text_instruction_dataset.ColumnMappedTextInstructionDataset",),
    "chat": ("~.datasets.llm.chat_dataset.ChatDataset",),
    "agent": ("~.datasets.llm.agent_chat.make_agent_chat_dataset",),
    "loader": ("torchdata.stateful_dataloader.StatefulDataLoader", "torch.utils.data.DataLoader"),
    "collater": ("~.datasets.utils.default_collater", "~.datasets.utils.packed_sequence_thd_collater"),
    "loss": (
        "~.loss.masked_ce.MaskedCrossEntropy",
        "~.loss.linear_ce.FusedLinearCrossEntropy",
        "~.loss.te_parallel_ce.TEParallelCrossEntropy",
        "~.loss.chunked_ce.ChunkedCrossEntropy",
    ),
    "adam": ("torch.optim.Adam",),
    "adamw": ("torch.optim.AdamW",),
    "fused_adam": ("transformer_engine.pytorch.optimizers.fused_adam.FusedAdam",),
    "distributed": (
        "~.distributed.fsdp2.FSDP2Manager",
        "~.distributed.config.FSDP2Config",
        "~.distributed.megatron_fsdp.MegatronFSDPManager",
    ),
    "mp_policy": ("torch.distributed.fsdp.MixedPrecisionPolicy",),
    "rng": ("~.training.rng.StatefulRNG",),
    "parallelizer": ("~.moe.parallelizer.parallelize_model",),
    "autopipeline": (
        "~.distributed.pipelining.config.PipelineConfig",
        "~.distributed.pipelining.AutoPipeline",
        "~.distributed.autopipeline.core.AutoPipeline",
    ),
}


def kind_of(keys: SectionReader, *kinds: str, name: str = "_target_", is_required: bool = False) -> str | None:
    """Return which of `kinds` the import path in the key `name` belongs to, or None after recording an error.

    If the key is missing and not required, return the first kind.
    """
    path = keys.get(name, str)
    if path is None and not is_required:
        return kinds[0]
    short = (path or "").replace("nemo_automodel.components.", "~.")
    for kind in kinds:
        if short in TARGETS[kind] and "~" not in str(path):  # a recipe may not use the abbreviation itself
            return kind
    known = ", ".join(dict.fromkeys(_short(target) for kind in kinds for target in TARGETS[kind]))
    given = f"is {path}, which has no equivalent in truetune" if path else "is missing"
    keys.refuse(name, f"{given}. The supported targets are {known}")
    if name == "_target_":
        keys.mark_all_read()
    return None


def _short(path: str) -> str:
    """Return the last part of an import path, or the last two for a method such as `from_pretrained`."""
    part_count = 2 if ".from_" in path else 1
    return ".".join(path.split(".")[-part_count:])
