"""NeMo Automodel's recipes, translated at the door. Nothing that they name is imported."""
