"""An export is made to be published, so it holds no text, path or name from the data's keys."""

import shutil

import pytest

from tests.support import live, tiny
from truetune.export.prompting import Prompting

TEMPLATE = (
    "{{ persona }}{{ loud }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_an_export_holds_nothing_private_and_the_run_still_chats_as_trained(saved, tmp_path, capsys, lora):
    folder = tmp_path / "secret-folder"
    folder.mkdir()
    data = tiny.write_jsonl(folder / "secret-file.jsonl", [{"secret_in": f"q{n}", "secret_out": "a"} for n in range(4)])
    (folder / "secret.jinja").write_text(TEMPLATE)
    source = {
        "path": str(data),
        "system_prompt": "secret system",
        "prompt_template": "secret form {secret_in}",
        "columns": {"completion": "secret_out"},
    }
    keys = {
        "data__train": source,
        "data__validation": source | {"name": "secret-name"},
        "data__chat_template": str(folder / "secret.jinja"),
        "data__template_args": {"persona": "secret persona", "loud": False},
        "model__tokenizer": str(shutil.copytree(saved("llama"), folder / "words")),
    }
    model = saved("llama") if lora else shutil.copytree(saved("llama"), folder / "model")  # an adapter names its base
    run = live.train(live.recipe(model, data, lora=lora, output="secret-run", **keys))
    later = live.export(run, "later", merge=bool(lora))

    for path in (*run.export.iterdir(), *later.iterdir()):
        assert b"secret" not in path.read_bytes(), path
    own = Prompting.read(run.export)
    public = Prompting.read(later)
    assert (own.system, own.common_template) == ("secret system", "secret form {secret_in}")
    assert (own.template_args, public.template_args) == (keys["data__template_args"], {"loud": False})
    capsys.readouterr()
    assert live.invoke("chat", later, "--prompt", "q1", "--max-tokens", 1)[0] == 0
    assert "prompts had a system message and a prompt template and arguments" in capsys.readouterr().err
