"""Config files: find one by path or shipped name, run it, and write one."""

import runpy
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lm.config.overrides import explain, without_secrets
from lm.config.settings import Config
from lm.places import SHIPPED_CONFIGS
from lm.util.errors import UserError
from lm.util.setting import failure_in


def find(name: str | Path) -> Path:
    shipped = {path.stem: path for path in sorted(SHIPPED_CONFIGS.glob("*.py"))}
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.stem in shipped and str(path.parent) in (".", "configs"):
        return shipped[path.stem]
    raise UserError(f"No config file {name}. Give a path, or one of: {', '.join(shipped)}.")


def execute(path: Path, predefined: dict[str, Any] | None = None) -> dict[str, Any]:
    """Run a config file and return its globals."""
    try:
        return runpy.run_path(str(path), init_globals=predefined)
    except ValidationError as error:
        raise UserError(f"{path}: {explain(error)}") from None
    except UserError:
        raise
    except Exception as error:
        raise UserError(failure_in(str(path), error)) from None


def read(path: Path) -> Config:
    config = execute(path).get("config")
    if not isinstance(config, Config):
        raise UserError(f"{path} must define `config = lm.Config(...)`.")
    return config


def as_source(config: Config) -> str:
    """A config file that holds the settings which differ from the defaults."""
    settings = without_secrets(config).model_dump(exclude_defaults=True)
    for slot in config.users_parts:  # Such a part has defaults of its own.
        group = getattr(config, slot.group)
        settings[slot.group] |= group.model_dump(include=group.of_parts & group.model_fields_set)
    lines = [f"    {name}={value!r}," for name, value in settings.items()]
    return "\n".join(["from lm import Config", "", "config = Config(", *lines, ")"])
