"""Keeps the verifier from running remote code that the user has not trusted."""

from collections.abc import Mapping
from pathlib import Path

from truetune.model.loading.remote import trust
from truetune.model.loading.remote.files import code_files
from truetune.model.loading.source import Source


def untrusted_files(export: Path, trained_digests: Mapping[str, str], trust_code: bool) -> list[str]:
    """Return the code files of an export, or of its base model, that are neither trusted nor those of training.

    Raise if the code is that of training, but has not been trusted on this machine.
    """
    export_source = Source(str(export), export, None)
    for source in filter(None, (export_source, export_source.adapter_base())):
        files = code_files(source)
        digests = trust.digests(files)
        if not trust_code:
            changed = [name for name in trust.unknown(files) if digests[name] != trained_digests.get(name)]
            if changed:
                return changed
        trust.require(files, source.name, trust_code)
    return []
