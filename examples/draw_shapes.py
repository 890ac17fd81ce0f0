"""Draws the images and writes the chats for shapes.yaml: `python examples/draw_shapes.py [FOLDER]`."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 40, 40), "green": (40, 170, 70), "blue": (50, 80, 220), "yellow": (240, 210, 40)}
CORNERS = {"triangle": 3, "square": 4, "circle": 60}
SIDE = 256


def draw(folder: Path, name: str, rng: random.Random) -> dict[str, object]:
    """Save an image of a random shape as `folder / name`, and return the chat about it."""
    colour = rng.choice(list(COLOURS))
    shape = rng.choice(list(CORNERS))
    radius = rng.randint(40, 80)
    centre = [rng.randint(radius, SIDE - radius) for _ in range(2)]
    image = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(image).regular_polygon((*centre, radius), CORNERS[shape], fill=COLOURS[colour])
    image.save(folder / name)
    question = {"role": "user", "content": "<image>File this drawing."}
    return {"messages": [question, {"role": "assistant", "content": f"{shape}/{colour}"}], "images": [name]}


def main() -> None:
    folder = Path(sys.argv[1] if sys.argv[1:] else "runs/shapes-data")
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 48), ("validation", 8)):
        rows = [draw(folder, f"{split}-{number}.png", rng) for number in range(count)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote train.jsonl, validation.jsonl and their images to {folder}")


if __name__ == "__main__":
    main()
