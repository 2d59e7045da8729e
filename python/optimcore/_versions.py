"""Refusing a framework that is older than the package's extras say."""

import re
from importlib import import_module

#: pyproject.toml has the same, and `make check-packages` tests these very releases.
OLDEST = {"torch": "2.5", "jax": "0.7.2", "optax": "0.2.6", "transformers": "4.47"}


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def require_recent(importer: str, *frameworks: str) -> None:
    for name in frameworks:
        found = import_module(name).__version__
        if _numbers(found) < _numbers(OLDEST[name]):
            raise ImportError(
                f"{importer} needs {name} {OLDEST[name]} or newer, but {found} is installed. "
                f"Upgrade it with: pip install '{name}>={OLDEST[name]}'"
            )
