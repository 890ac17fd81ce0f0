"""Translating Automodel's `step_scheduler`, data loaders and `packed_sequence`: the size and number of steps."""

from truetune.recipe.automodel import reasons
from truetune.recipe.automodel.targets import kind_of
from truetune.recipe.automodel.translation import SectionReader

_WORKER_KEYS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")


def translate_batch(top: SectionReader) -> int:
    """Translate the batch size and the data loaders. Return the tokens in a pack, or 0 without packing."""
    steps = top.section("step_scheduler")
    loader = top.section("dataloader")
    pack_tokens = _pack_tokens(top.section("packed_sequence"))
    if steps.get("grad_acc_steps") is not None:
        steps.refuse(
            "grad_acc_steps",
            "is from an early Automodel, and makes a step grow with the number of ranks. Instead, set "
            "local_batch_size to dataloader.batch_size, and global_batch_size to the product of "
            "dataloader.batch_size, grad_acc_steps and the data-parallel size",
        )
    global_batch_size = steps.count("global_batch_size", 32)
    local_batch_size = steps.count("local_batch_size", 1)
    # Automodel derives the number of micro-batches in a step from local_batch_size, whatever the loader's batch size.
    loader_batch_size = loader.count("batch_size", local_batch_size)
    if global_batch_size * loader_batch_size % local_batch_size:
        loader.refuse("batch_size", "gives a step a fractional number of rows. Remove it")
    rows = max(1, global_batch_size * loader_batch_size // local_batch_size)
    if pack_tokens:
        steps.put("train.batch_tokens", rows * pack_tokens, "global_batch_size")
        top.put("train.pack_tokens", pack_tokens, "packed_sequence.packed_sequence_size")
        steps.put("train.micro_batch_tokens", loader_batch_size * pack_tokens, "local_batch_size")
    else:
        steps.put("train.batch_size", rows, "global_batch_size")
        if loader_batch_size == local_batch_size:
            steps.ignore(reasons.BATCHING, "local_batch_size")

    loader.put("data.shuffle", loader.get("shuffle", bool), "shuffle")
    if loader.get("drop_last", bool):
        top.translation.note_difference("dataloader.drop_last drops nothing: an epoch's last samples are a short step.")
    _translate_loader(loader)
    for name in top.unread():
        if name.startswith("validation_dataloader"):
            validation_loader = top.section(name)
            _translate_loader(validation_loader)
            validation_loader.ignore("every validation sample is scored once", "batch_size", "shuffle", "drop_last")
    return pack_tokens


def translate_length(steps: SectionReader, has_validation: bool, is_saving: bool) -> None:
    """Translate the length of the run, and how often it saves and validates."""
    epochs = steps.count("num_epochs")
    max_steps = steps.count("max_steps")
    if epochs is None and max_steps and steps.has("num_epochs"):
        steps.put("train.steps", max_steps, "max_steps")
    else:
        steps.put("train.epochs", epochs or 10, "num_epochs")
        steps.put("train.step_limit", max_steps, "max_steps")

    save_every = steps.count("ckpt_every_steps", None if steps.has("ckpt_every_steps") else 100)
    steps.put("checkpoint.every", save_every if is_saving else None, "ckpt_every_steps")
    if not is_saving and (steps.has("val_every_steps") or not has_validation):
        steps.ignore("checkpoint.enabled is false", "ckpt_every_steps")
    if has_validation:  # Automodel also validates whenever it would save
        steps.put("train.validate_every", steps.count("val_every_steps", save_every), "val_every_steps")
    else:
        steps.ignore("there is no validation data", "val_every_steps")
    for name in ("start_step", "start_epoch"):
        steps.require_off(name, "a run that begins in the middle", 0)
    steps.ignore(reasons.SAVING, "save_checkpoint_every_epoch", "preemption_signal")
    steps.ignore(reasons.LOGGING, "log_remote_every_steps", "loss_average_window_steps")
    steps.ignore("validation has its own interval", "validate_on_checkpoint")
    steps.ignore(reasons.KERNELS, "gc_every_steps")


def _pack_tokens(keys: SectionReader) -> int:
    """Read `packed_sequence`, and return the tokens in a pack, or 0 without packing."""
    size = keys.count("packed_sequence_size", 0, least=0)
    if not size:
        keys.ignore("packed_sequence_size is 0", "packing_strategy", "max_packs", "prepacked")
    else:
        if keys.choice("packing_strategy", {"thd": False, "neat": True}):
            keys.translation.note_difference("Packs are filled in order, so they hold a little less than under `neat`.")
        keys.require_off("max_packs", "a limit in packs rather than in rows", None)
        keys.require_off("prepacked", "data that is packed already")
    keys.ignore(reasons.UNREAD, "split_across_pack")
    keys.ignore(reasons.KERNELS, "num_proc")
    return size


def _translate_loader(keys: SectionReader) -> None:
    """Check a data loader's class and collate function, and ignore its worker settings."""
    if kind_of(keys, "loader") is None:
        return
    if keys.is_section("collate_fn"):
        collater = keys.section("collate_fn")
        if kind_of(collater, "collater"):
            collater.ignore(reasons.BATCHING, "pad_seq_len_divisible")
    else:
        kind_of(keys, "collater", name="collate_fn")  # records an error for an unknown function
    keys.ignore(reasons.KERNELS, *_WORKER_KEYS)
