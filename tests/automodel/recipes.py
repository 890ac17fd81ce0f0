"""Automodel recipes, written for these tests from the description of the format."""

import copy
import json
from pathlib import Path

from tests.support import tiny
from truetune.recipe import read, syntax

C = "nemo_automodel.components."
SQUAD = C + "datasets.llm.squad.make_squad_dataset"
HELLASWAG = C + "datasets.llm.hellaswag.HellaSwag"
COLUMNS = C + "datasets.llm.column_mapped_text_instruction_dataset.ColumnMappedTextInstructionDataset"
CHAT = C + "datasets.llm.chat_dataset.ChatDataset"
AGENT = C + "datasets.llm.agent_chat.make_agent_chat_dataset"
LORA = C + "_peft.lora.PeftConfig"
LEAST = {
    "recipe": "TrainFinetuneRecipeForNextTokenPrediction",
    "model": {
        "_target_": "nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained",
        "pretrained_model_name_or_path": "m",
    },
    "dataset": {"_target_": SQUAD, "dataset_name": "squad.jsonl"},
    "optimizer": {"_target_": "torch.optim.Adam", "lr": "1e-3"},
}


def tree(model="m", **keys):
    """Return the minimal recipe with `keys` set. In a key, `__` stands for the dot and `target` for `_target_`."""
    found = copy.deepcopy(LEAST)
    found["model"]["pretrained_model_name_or_path"] = str(model)
    for key, value in keys.items():
        *sections, name = key.split("__")
        place = found
        for section in sections:
            place = place.setdefault(section, {})
        place["_target_" if name == "target" else name] = value
    return found


def write(model="m", **keys):
    """Write an Automodel recipe to recipe.yaml, and return that name."""
    Path("recipe.yaml").write_text(syntax.dump(tree(model, **keys)))
    return "recipe.yaml"


def convert(*flags, model="m", is_rehearsal=False, **keys):
    """Translate an Automodel recipe, and return the truetune recipe and the notes as one text."""
    notes = []
    return read.from_arguments([write(model, **keys), *map(str, flags)], notes.append, is_rehearsal), "\n".join(notes)


def squad(count, path="squad.jsonl"):
    """Write `count` rows in SQuAD's format, and return the path."""
    rows = [
        {"context": f"the sum is {n}", "question": "what is it?", "answers": {"text": [f" it is {n} ", "other"]}}
        for n in range(count)
    ]
    return str(tiny.write_jsonl(Path(path), rows))


def hellaswag(count, path="hellaswag.jsonl"):
    """Write `count` rows in HellaSwag's format, and return the path. The eighth is much longer than the others."""
    rows = [
        {"ctx": "it is " * (20 if n == 7 else n % 5) + "th", "endings": ["no", f"e sum {n}"], "label": "1"}
        for n in range(count)
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
