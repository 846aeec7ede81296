"""How much output a result holds, and how much is stored."""

from pydantic import Field, PositiveFloat

from cellblock.settings.values import Group, Size


class OutputSettings(Group):
    """The first two bound one result. The others bound the artifact store."""

    max_output_bytes: Size = Field(50 << 10, ge=256)
    max_media_bytes: Size = Field(4 << 20, ge=0)
    max_artifact_bytes: Size = Field(1 << 30, ge=1024)
    max_store_bytes: Size = Field(10 << 30, ge=1024)
    artifact_days: PositiveFloat = 30
