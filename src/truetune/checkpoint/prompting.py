"""The export's prompting.json: how training wrote its prompts, as far as the chat template leaves that open."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue, ValidationError

from truetune.checkpoint.durable import write_json
from truetune.checkpoint.run import FORMAT, read_versioned
from truetune.errors import BadInput
from truetune.recipe.schema import DataSource, Recipe

PROMPTING = "prompting.json"


class Prompting(BaseModel):
    """The defaults suit a model from elsewhere."""

    is_chat: bool = True
    system: str | None = None
    template_args: dict[str, JsonValue] = {}
    prompt_templates: list[str] = []
    common_template: str | None = None  # the one of those that wrote every prompt
    date: datetime.date | None = None
    trust_remote_code: bool = True  # false where transformers' class was trained in the place of the model's own

    @staticmethod
    def of(recipe: Recipe, habits: Mapping[str, Any]) -> "Prompting":
        """What the rows showed goes before what the recipe says."""
        data = recipe.data
        sources = data.train if isinstance(data.train, list) else [data.train]
        forms = [(isinstance(own, DataSource) and own.prompt_template) or data.prompt_template for own in sources]
        said = {
            "is_chat": data.chat_template != "none",
            "template_args": data.template_args,
            "prompt_templates": list(dict.fromkeys(filter(None, forms))),
            "common_template": forms[0] if len(set(forms)) == 1 else None,
            "date": data.date,
            "trust_remote_code": recipe.model.trust_remote_code,
        }
        return Prompting.model_validate({**said, **habits})

    @staticmethod
    def read(export: Path) -> "Prompting | None":
        if not (path := export / PROMPTING).is_file():
            return None
        try:
            return Prompting.model_validate(read_versioned(path, FORMAT))
        except ValidationError as error:
            fault = error.errors()[0]
            raise BadInput(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None

    def write(self, export: Path) -> None:
        write_json(export / PROMPTING, {"format": FORMAT, **self.model_dump(mode="json")})
