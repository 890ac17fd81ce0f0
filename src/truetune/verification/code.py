"""The code that the stranger would run for an export. It runs none that the user has not agreed to."""

from collections.abc import Mapping
from pathlib import Path

from truetune.model.loading.remote import trust
from truetune.model.loading.remote.files import code_files
from truetune.model.loading.source import Source


def foreign(export: Path, trained: Mapping[str, str], consent: bool) -> list[str]:
    """The files that are neither trusted nor those of training, whose digests `trained` holds.

    Raises if the code is that of training, but has not been trusted on this machine.
    """
    own = Source(str(export), export, None)
    for source in filter(None, (own, own.adapter_base())):
        files = code_files(source)
        digests = trust.digests(files)
        if not consent and (names := [name for name in trust.unknown(files) if digests[name] != trained.get(name)]):
            return names
        trust.require(files, source.name, consent)
    return []
