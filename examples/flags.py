"""The command line that the experiments share."""

import argparse
from pathlib import Path


def parse(description: str, **defaults: int | list[int] | list[float]) -> argparse.Namespace:
    """A flag for each default, and `--out` for the folder of the figure and the stored runs."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name, default in defaults.items():
        kind, count = (type(default[0]), "+") if isinstance(default, list) else (int, None)
        parser.add_argument(f"--{name}", type=kind, default=default, nargs=count, help=name)
    parser.add_argument("--out", default="runs/experiments", help="the folder for the figure and the stored runs")
    args = parser.parse_args()
    for name in defaults:
        value = getattr(args, name)
        if min(value if isinstance(value, list) else [value]) <= 0:
            parser.error(f"--{name} must be above 0")
    if "://" in args.out:
        parser.error(f"--out must be a local folder, got {args.out}")
    args.out = Path(args.out).expanduser()
    args.out.mkdir(parents=True, exist_ok=True)
    return args
