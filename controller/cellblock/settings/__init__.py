"""Every setting, under a flat name. docs/settings.md describes each.

To add one, put a field in its concern's module, a key in `keywords.py` and a row in the docs.
"""

import difflib
from collections.abc import Iterable
from typing import Any, Self

from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from cellblock.errors import InvalidSetting, explain
from cellblock.settings.backend import BackendSettings
from cellblock.settings.client import ClientSettings
from cellblock.settings.image import ImageSettings
from cellblock.settings.keywords import SettingKeywords
from cellblock.settings.output import OutputSettings
from cellblock.settings.policy import PolicySettings
from cellblock.settings.server import ServerSettings
from cellblock.settings.sessions import SessionSettings
from cellblock.settings.sources import XCSH_VARIABLES, Variables, config_file, xcsh_variables
from cellblock.settings.workspace import WorkspaceSettings

__all__ = ["FOR_PEOPLE", "FOR_SERVERS", "XCSH_VARIABLES", "SettingKeywords", "Settings"]

# The defaults of `mcp` and `repl`: people pause, and expect their variables to be there afterwards.
FOR_PEOPLE: dict[str, Any] = {"idle_timeout": 3600}
# The defaults of `serve`, which has many clients.
FOR_SERVERS: dict[str, Any] = FOR_PEOPLE | {"max_sessions": 32}


class Settings(
    ServerSettings,
    OutputSettings,
    SessionSettings,
    PolicySettings,
    ImageSettings,
    BackendSettings,
    WorkspaceSettings,
    ClientSettings,
    BaseSettings,
):
    """Keywords, then `CELLBLOCK_*` variables, then xcsh's, then `config.toml`."""

    model_config = SettingsConfigDict(
        env_prefix="CELLBLOCK_", validate_default=False, defer_build=False
    )

    @classmethod
    def load(cls, defaults: dict[str, Any] | None = None, /, **keywords: Any) -> Self:
        """Read every source. `defaults` are a front door's own, and yield to all the others.

        A keyword that is None counts as not given. Raises `InvalidSetting`.
        """
        given = {name: value for name, value in keywords.items() if value is not None}
        cls._refuse_unknown(given)
        try:
            settings = cls(**given)
        except ValidationError as error:
            raise InvalidSetting(f"Bad setting: {explain(error)}") from None
        chosen = settings.model_fields_set
        unset = {name: value for name, value in (defaults or {}).items() if name not in chosen}
        return settings.model_copy(update=unset)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """The sources, strongest first. A `.env` file is not one: it would be the workspace's."""
        variables = Variables(cls)
        home = init_settings().get("home") or variables().get("home")
        in_file = config_file(home or cls.model_fields["home"].default)
        cls._refuse_unknown(in_file)
        return init_settings, variables, InitSettingsSource(cls, in_file | xcsh_variables())

    @classmethod
    def _refuse_unknown(cls, names: Iterable[str]) -> None:
        for name in sorted(set(names) - cls.model_fields.keys()):
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            advice = f"Did you mean {close[0]!r}? " if close else ""
            raise InvalidSetting(
                f"Unknown setting {name!r}. {advice}The settings are: {', '.join(cls.model_fields)}"
            )
