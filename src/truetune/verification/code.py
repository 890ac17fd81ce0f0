"""The code that the stranger would run for an export. It runs none that the user has not agreed to."""

from collections.abc import Mapping
from pathlib import Path

from truetune.errors import BadInput
from truetune.model.remote import trust
from truetune.model.remote.files import code_files
from truetune.model.source import Source, locate


def foreign(export: Path, trained: Mapping[str, str], consent: bool) -> list[str]:
    """The files that are neither trusted nor those of training, whose digests `trained` holds.

    Raises if the code is that of training, but has not been trusted on this machine.
    """
    sources = [Source(str(export), export, None)]
    if adapter := sources[0].read_json("adapter_config.json"):
        try:
            sources.append(locate(str(adapter.get("base_model_name_or_path")), adapter.get("revision")))
        except BadInput as error:
            raise BadInput(f"The adapter cannot be verified without its base model. {error}") from None
    for source in sources:
        files = code_files(source)
        digests = trust.digests(files)
        if not consent and (names := [name for name in trust.unknown(files) if digests[name] != trained.get(name)]):
            return names
        trust.require(files, source.name, consent)
    return []
