"""The entry point of `python -m truetune`."""

from truetune.cli.main import main

if __name__ == "__main__":
    main()
